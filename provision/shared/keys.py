"""SSH public keys."""

import base64
import hashlib


def fingerprint(key: str) -> str:
    """The fingerprint of a "TYPE BASE64" key, as `ssh-keygen -l` shows it."""
    digest = hashlib.sha256(base64.b64decode(key.split()[1], validate=True)).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")
