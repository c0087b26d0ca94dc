"""A client for the cluster's registry."""

from __future__ import annotations

import json
import posixpath
import re
import threading
from typing import TYPE_CHECKING, Any, Callable, Collection, Iterable, Iterator, Mapping

from provision.shared import disk, paths, process
from provision.shared.errors import GpufabError, Unknown
from provision.shared.registry import MANIFESTS

if TYPE_CHECKING:
    import http.client

_UNREACHABLE_FIX = (
    "Check that the registry's node is up and its port open, then run `gpufab bootstrap` (admins only) on all nodes."
)
_COLLECTION_PAUSES = (1, 2, 4, 8, 16)


def pull(reference: str, say: Callable[[str], None], abandon: threading.Event) -> None:
    """containerd resumes a layer that arrived spoilt in an earlier pull, until its garbage collector has run."""
    argv = ["docker", "--config", paths.DOCKER_LOGIN, "pull", reference]
    result = process.stream(argv, say, abandon=abandon)
    for seconds in _COLLECTION_PAUSES:
        if not (result.code and "unexpected commit digest" in result.tail()) or abandon.wait(seconds):
            break
        result = process.stream(argv, say, abandon=abandon)
    result.check(f"pulling {reference}", _UNREACHABLE_FIX)


def push(tag: str, say: Callable[[str], None], abandon: threading.Event) -> None:
    argv = ["docker", "--config", paths.DOCKER_LOGIN, "push", tag]
    process.stream(argv, say, abandon=abandon).check(f"pushing {tag}", "See `docker logs gpufab-registry`.")


def digest(registry: str, name: str, version: str, seconds: float = 30) -> str | None:
    """The digest that the registry itself gives for a tag or digest; None if it has no such image."""
    with Repository(registry, name, seconds).request("HEAD", f"manifests/{version}", expect=(200, 404)) as response:
        return response.getheader("Docker-Content-Digest") if response.status == 200 else None


class LoginUnavailable(Unknown):
    """This node's CA certificate or credential for the registry is missing or unusable."""


class LoginRejected(GpufabError):
    """The registry refuses this node's credential."""


class Repository:
    def __init__(self, registry: str, name: str, seconds: float = 120) -> None:
        self.registry = registry
        self.name = name
        self._timeout = seconds

    @classmethod
    def of(cls, reference: str) -> Repository:
        registry, _, name = reference.partition("@")[0].partition("/")
        return cls(registry, name)

    def request(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        expect: Collection[int] = (),
    ) -> http.client.HTTPResponse:
        """`path` is relative to the repository, unless it starts with a slash."""
        import http.client
        import ssl

        config = json.loads(disk.read(f"{paths.DOCKER_LOGIN}/config.json") or "{}")
        login = config.get("auths", {}).get(self.registry)
        if not login:
            raise LoginUnavailable(
                "the registry is not set up", "Run `gpufab bootstrap` (admins only) with the registry role."
            )
        fix = "See `docker logs gpufab-registry`, and the free space on that node." if body else _UNREACHABLE_FIX
        default_headers = {"Authorization": f"Basic {login['auth']}", "Accept": MANIFESTS, "Connection": "close"}
        try:
            tls_context = ssl.create_default_context(cafile=paths.registry_ca(self.registry))
            connection = http.client.HTTPSConnection(self.registry, timeout=self._timeout, context=tls_context)
            connection.request(
                method, posixpath.join("/v2", self.name, path), body, {**default_headers, **(headers or {})}
            )
            response = connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            error_class = LoginUnavailable if isinstance(error, (FileNotFoundError, ssl.SSLError)) else Unknown
            raise error_class(f"the registry at {self.registry} does not answer: {error}", fix) from None
        if expect and response.status not in expect:
            refusal = LoginRejected if response.status == 401 else GpufabError
            with response:
                raise refusal(f"the registry at {self.registry} answers {response.status} {response.reason}", fix)
        return response

    def document(self, path: str) -> Any:
        with self.request("GET", path, expect=(200,)) as response:
            return json.load(response)

    def blob(self, digest: str, offset: int) -> Iterator[bytes]:
        range_header = {"Range": f"bytes={offset}-"} if offset else {}
        with self.request("GET", f"blobs/{digest}", headers=range_header, expect=(206 if offset else 200,)) as response:
            yield from iter(lambda: response.read(1 << 18), b"")

    def upload(self, chunks: Iterable[bytes]) -> dict[str, Any]:
        """Upload a blob, and return its digest and size. The registry verifies the digest."""
        import hashlib

        hasher, size = hashlib.sha256(), 0

        def hashed_chunks() -> Iterator[bytes]:
            nonlocal size
            for chunk in chunks:
                hasher.update(chunk)
                size += len(chunk)
                yield chunk

        def send(method: str, path: str, body: Iterable[bytes] | None = None) -> str:
            with self.request(method, path, body, {"Content-Type": "application/octet-stream"}, (201, 202)) as response:
                return re.sub(r"^https?://[^/]*", "", response.headers["Location"])

        location = send("POST", "blobs/uploads/")
        location = send("PATCH", location, hashed_chunks())
        digest = f"sha256:{hasher.hexdigest()}"
        send("PUT", f"{location}{'&' if '?' in location else '?'}digest={digest}")
        return {"digest": digest, "size": size}

    def put_manifest(self, tag: str, manifest: Mapping[str, Any]) -> None:
        body = json.dumps(manifest).encode()
        headers = {"Content-Type": manifest["mediaType"]}
        self.request("PUT", f"manifests/{tag}", body, headers, expect=(201,)).close()
