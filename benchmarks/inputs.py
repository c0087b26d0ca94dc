"""Large inputs at two sizes, ten times apart, and inputs past a limit. Each run has a cap on CPU time and memory."""

import functools
import resource
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import process
from benchmarks.figures import Figure, in_turns, require

_CAPS = {resource.RLIMIT_CPU: 30, resource.RLIMIT_AS: 1 << 30}
_GROWTH = 10
_REFUSAL_SECONDS = 3
_BAD_INPUT = 2  # the exit code

Files = Mapping[str, str]


class Case(NamedTuple):
    files: Callable[[int], Files]  # at 1 or 10 times the size
    arguments: Sequence[str]
    expected: str  # near the end of the output
    code: int = 0


def _variables(count: int, indent: int = 0, value: str = "text") -> str:
    return "".join(f"{' ' * indent}item_{number}: {value}\n" for number in range(count))


def _inventory(hosts: int, variables: str = "") -> Files:
    return {"inventory.yml": f"all:\n  hosts:\n    node[1:{hosts}]:\n  vars:\n{variables}"}


def _plain(scale: int) -> Files:
    return _inventory(500 * scale, _variables(100 * scale, 4))


def _project(scale: int) -> Files:
    files = {"ansible.cfg": "[defaults]\ninventory = hosts\n", "group_vars/all.yml": _variables(100 * scale)}
    for rack in range(10 * scale):
        files[f"hosts/rack{rack}"] = f"[rack{rack}]\nnode[{50 * rack + 1}:{50 * rack + 50}]\n"
        files[f"group_vars/rack{rack}/main.yml"] = _variables(10)
    return files | {f"host_vars/node{number}.yml": _variables(2) for number in range(1, 500 * scale + 1)}


def _aliases(hosts: int, variables: int) -> Files:
    lines = "".join(f"    node{number}: {{<<: *shared}}\n" for number in range(1, hosts + 1))
    return {"inventory.yml": f"all:\n  vars: &shared\n{_variables(variables, 4)}  hosts:\n{lines}"}


def _templates(scale: int) -> Files:
    settings = (
        "    registry_node: '{{ groups.all[0] }}'\n"
        "    workspace_dir: '/data/{{ inventory_hostname }}/{{ groups.all | length }}'\n"
        "    train_on_end: 'echo{% for host in groups.all %} {{ hostvars[host].item_0 }}{% endfor %}'\n"
    )
    return _inventory(500 * scale, settings + _variables(100 * scale, 4, "'{{ inventory_hostname }}'"))


def _job_file(scale: int) -> Files:
    arguments = "".join(f"  - --flag{number}\n" for number in range(5000 * scale))
    return {"job.yml": f"args:\n{arguments}np: many\n"}


def _long_line(scale: int) -> Files:
    return {
        "job.log": "0123456789abcdefghijklmnopqrstuvwxyz" * 300_000 * scale + "\nRuntimeError: CUDA out of memory.\n"
    }


# It reads and checks every host's settings, as any command that connects does, and then stops at the unknown role.
_CHECK = ["bootstrap", "--check", "--roles", "unknown"]
_CHECKED = "there is no role named 'unknown'"
_LINEAR = {
    "5,000 hosts with 1,000 variables": Case(_plain, _CHECK, _CHECKED, _BAD_INPUT),
    "The same in an Ansible project": Case(_project, _CHECK, _CHECKED, _BAD_INPUT),
    "The same with templates": Case(_templates, _CHECK, _CHECKED, _BAD_INPUT),
    "5,000 hosts with a YAML alias each": Case(lambda scale: _aliases(500 * scale, 20), _CHECK, _CHECKED, _BAD_INPUT),
    "`inventory`, 5,000 hosts with 100 variables": Case(
        lambda scale: _inventory(500 * scale, _variables(100, 4)), ["inventory"], "all: node1"
    ),
    "A job file with 50,000 `args`": Case(_job_file, ["train", "--job", "job.yml"], "np: 'many'", _BAD_INPUT),
    "`explain`, one line of 108 MB": Case(_long_line, ["explain", "job.log"], "out of memory"),
}
_LOOPS = "    train_on_end: '{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}'\n"
_REFUSED = {
    "`inventory`, 5,000 hosts with 1,000 variables": Case(_plain, ["inventory"], "too many to show", _BAD_INPUT),
    "A range of a billion hosts": Case(lambda _: _inventory(10**9), _CHECK, "50,000 hosts", _BAD_INPUT),
    "Aliases for 5 million variables": Case(lambda _: _aliases(5000, 1000), _CHECK, "1,000,000 values", _BAD_INPUT),
    "A template with 10 billion passes": Case(lambda _: _inventory(1, _LOOPS), _CHECK, "1,000,000 passes", _BAD_INPUT),
}


def _run(case: Case, scale: int) -> tuple[float, int]:
    """Its CPU seconds and its megabytes."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for path, text in case.files(scale).items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(text)
        usage = process.run([process.GPUFAB, *case.arguments], directory, _CAPS)
    is_right = usage.code == case.code and case.expected in usage.output
    require(is_right, f"{' '.join(case.arguments)} ended with {usage.code}:\n{usage.output}")
    return round(usage.cpu, 2), round(usage.megabytes)


def measure(runs: int) -> Iterator[Figure]:
    for name, case in _LINEAR.items():
        sides = {f"{name}, {scale}x": functools.partial(_run, case, scale) for scale in (1, _GROWTH)}
        small, large = ([seconds for seconds, _ in side] for side in in_turns(sides, runs).values())
        yield Figure(name, "a tenth of it", large, small, _GROWTH)
    for name, case in _REFUSED.items():
        (side,) = in_turns({name: functools.partial(_run, case, _GROWTH)}, runs).values()
        yield Figure(f"Refused: {name}", "the limit", [seconds for seconds, _ in side], [_REFUSAL_SECONDS], 1)
