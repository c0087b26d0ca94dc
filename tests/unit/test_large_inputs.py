"""Inputs that are small on disk and large in effect. benchmarks/inputs.py measures their time."""

import pytest

from provision.cli.common import Invocation
from provision.cli.main import run
from provision.config import limits
from provision.config.inventory import load, templates
from provision.diagnose.explain import reading
from provision.shared.errors import InputError


@pytest.fixture
def write(tmp_path):
    def write(*variables, hosts="node[1:3]:"):
        path = tmp_path / "inventory.yml"
        path.write_text("\n    ".join([f"all:\n  hosts:\n    {hosts}\n  vars:", *variables]))
        return path

    return write


def test_a_template_over_all_hosts_is_evaluated_once(write, monkeypatch):
    hosts = load(
        write(
            "own: '{{ inventory_hostname }}/{{ groups.all[0] }}'",
            "everyone: '{% for name in groups.all %}{{ hostvars[name].own }} {{ loop.length }} {% endfor %}'",
        )
    ).hosts
    sources, render = [], templates.render
    monkeypatch.setattr(templates, "render", lambda source, *rest: sources.append(source) or render(source, *rest))
    assert {host.get("everyone") for host in hosts} == {"node1/node1 3 node2/node1 3 node3/node1 3 "}
    assert len(sources) == 1 + len(hosts)


def test_a_common_result_is_masked_and_secret_for_every_host(write):
    inventory = load(write("token: hunter2", "copy: '{{ hostvars.node1.token }}'"))
    layer = inventory.hosts[0]._variables.layers[0]
    layer["token"] = layer["token"]._replace(is_secret=True)
    for host in inventory.hosts:
        assert (host.get("copy"), host.is_decrypted("copy")) == ("hunter2", True)
        assert "hunter2" not in str(host.shown())


def test_hosts_that_are_shown_together_keep_their_own_values(write):
    path = write("a: 1", "b: ['{{ inventory_hostname }}']", hosts="x:\n    y: {a: 2}\n    z:")
    cache = {}
    shown = [host.shown(cache) for host in load(path).hosts]
    assert shown == [{"a": 1, "b": ["x"]}, {"a": 2, "b": ["y"]}, {"a": 1, "b": ["z"]}]


def test_loops_are_limited_together(write, monkeypatch):
    monkeypatch.setattr(limits, "LOOP_PASSES", 100)
    loops = "'{%% for a in range(%d) %%}{%% for b in range(9) %%}{%% endfor %%}{%% endfor %%}done'"
    host = load(write(f"few: {loops % 10}", f"many: {loops % 11}")).hosts[0]
    assert host.get("few") == "done"
    with pytest.raises(InputError, match="more than 100 passes"):
        host.get("many")


def test_aliases_of_long_text_count_by_its_length(write):
    with pytest.raises(InputError, match="1,000,000 values"):
        load(write(f"a: &a {'x' * 100_000}", f"b: [{', '.join(['*a'] * 1000)}]"))


@pytest.mark.parametrize(("limit", "most"), [("SHOWN_VALUES", 2), ("SHOWN_CHARS", 20)])
def test_inventory_shows_fewer_hosts_past_a_limit(write, monkeypatch, capsys, limit, most):
    monkeypatch.setattr(limits, limit, most)
    arguments = ["inventory", "-i", str(write("a: text"))]
    assert run(arguments, Invocation()) == InputError.exit_code
    assert "--limit" in capsys.readouterr().err
    assert run([*arguments, "--limit", "node2"], Invocation()) == 0
    assert 'a: "text"' in capsys.readouterr().out


def test_a_long_line_is_kept_without_a_search(monkeypatch):
    searched = []
    monkeypatch.setattr(reading, "_lines_containing", lambda text, needles: searched.append(text) or ())
    line = "word" * 100_000
    assert list(reading.filter_lines([f"{line}\n".encode()], ["Error"], [])) == [(0, line)]
    assert not any(searched)
