"""The kinds that need neither root nor a service. The lab tests have the others."""

import json
import os

import pytest

from provision.node.resources.commands import Check, Command
from provision.node.resources.directories import Directory
from provision.node.resources.files import Block, File, JsonKeys
from provision.node.state import State
from provision.shared.errors import GpufabError

KINDS = {
    "file": lambda path: File(path, "text", 0o640),
    "block": lambda path: Block(path, "x", ["line"]),
    "json": lambda path: JsonKeys(path, {"a": 1}),
    "directory": lambda path: Directory(path, 0o700),
    "command": lambda path: Command("c", ["touch", path], ["test", "-e", path]),
}


def statuses(results):
    return [result["status"] for result in results]


@pytest.mark.parametrize("kind", KINDS)
def test_check_apply_apply_again_and_repair(apply, tmp_path, kind):
    path = tmp_path / "a b$(c)"
    resource = KINDS[kind](str(path))
    assert statuses(apply(resource, check=True)) == ["changed"]
    assert list(tmp_path.iterdir()) == []
    assert statuses(apply(resource, resource)) == ["changed", "ok"]
    path.rmdir() if path.is_dir() else path.unlink()
    assert statuses(apply(resource)) == ["changed"]
    assert path.exists()


def test_a_write_keeps_symlink_mode_bytes_and_the_original(apply, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"caf\xe9\r\n")
    real.chmod(0o604)
    link.symlink_to(real)
    for line in ("one", "two"):
        apply(Block(str(link), "x", [line]))
    assert link.is_symlink()
    assert real.read_bytes().startswith(b"caf\xe9\r\n# BEGIN gpufab x\ntwo\n")
    assert real.stat().st_mode & 0o777 == 0o604
    assert (tmp_path / f"state/originals{link}").read_bytes() == b"caf\xe9\r\n"
    assert sorted(os.listdir(tmp_path)) == ["link", "real", "state"]


def test_a_secret_is_private_and_in_no_diff(apply, tmp_path):
    results = apply(File(str(tmp_path / "key"), "hunter2", secret=True))
    assert "hunter2" not in json.dumps(results)
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_a_file_that_fails_validation_is_put_back(apply, tmp_path):
    (tmp_path / "f").write_text("old")
    (result,) = apply(File(str(tmp_path / "f"), "new", validate=["sh", "-c", "echo bad line; false"]))
    assert "bad line" in result["message"]
    assert (tmp_path / "f").read_text() == "old"


def test_broken_json_is_refused_not_replaced(apply, tmp_path):
    (tmp_path / "f").write_text('{"a": 1,\n oops}')
    (result,) = apply(JsonKeys(str(tmp_path / "f"), {"b": 2}))
    assert result["status"] == "failed"
    assert "line 2" in result["message"]
    assert "oops" in (tmp_path / "f").read_text()


def test_a_repair_that_does_not_hold_is_a_failure(apply):
    assert "still wrong" in apply(Command("c", ["true"], ["false"]))[0]["message"]


def test_a_failure_stops_its_role_and_those_that_need_it(apply):
    fails, passes = Check("f", ["false"], "no", "mend"), Check("p", ["true"], "no", "mend")
    results = apply(("a", [], fails), ("a", [], passes), ("b", ["a"], passes), ("c", [], passes))
    assert statuses(results) == ["failed", "blocked", "blocked", "ok"]


def test_a_proof_runs_once_for_the_same_inputs_and_never_under_check(apply, tmp_path):
    def proof(key):
        return Check("p", ["sh", "-c", f"echo >> {tmp_path}/runs"], "no", "mend", once_for=[key])

    assert statuses(apply(proof("a"), check=True)) == ["unknown"]
    assert statuses(apply(proof("a"), proof("a"), proof("b"))) == ["ok"] * 3
    assert (tmp_path / "runs").read_text() == "\n\n"


def test_advice_is_only_a_warning(apply):
    assert statuses(apply(Check("a", ["false"], "no", "mend", advice=True))) == ["warning"]


@pytest.mark.parametrize(("text", "cause"), [('{"format": 2}', "newer gpufab"), ("{", "damaged"), ("[]", "damaged")])
def test_state_that_cannot_be_understood_is_refused(tmp_path, text, cause):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(GpufabError, match=cause):
        State(str(tmp_path))
