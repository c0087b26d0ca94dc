"""The controller's cost for each host, at 100 and 1,000 simulated nodes with the default roles."""

import functools
import multiprocessing
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks import process, simulated_nodes
from benchmarks.figures import Figure, in_turns, require

_FEW, _MANY = 100, 1000
_MOST_GROWTH = 1.3
_MOST_MEGABYTES = 600
_COMMANDS = {
    "first bootstrap": ["bootstrap"],
    "bootstrap with no change": ["bootstrap", "--fail-on-change"],
    "status": ["status", "--timeout", "3600"],
    "run": ["run", "--timeout", "3600", "--", "true"],
}
_ROWS = {
    "cpu_ms_per_host": ("CPU per host", "ms", _MOST_GROWTH),
    "sent_kb_per_host": ("Sent to each host", "kB", None),
    "received_kb_per_host": ("Received from each host", "kB", None),
}
# One process serves all nodes, so they answer far more slowly than real ones.
_TIMEOUTS = {"ssh_connect_timeout": 3600, "ssh_silence_timeout": 3600}


class Cost(NamedTuple):
    cpu_ms_per_host: float
    megabytes: float
    sent_kb_per_host: float
    received_kb_per_host: float


def _write_project(directory: Path, ports: Sequence[int]) -> None:
    key = directory / "key"
    key.touch(0o600)
    key.write_text(simulated_nodes.new_private_key())
    hosts = {f"node{number}": {"ansible_port": port} for number, port in enumerate(ports, 1)}
    login = {"ansible_host": "127.0.0.1", "ansible_user": "root", "ansible_ssh_private_key_file": str(key)}
    inventory = {"all": {"hosts": hosts, "vars": login | _TIMEOUTS}}
    (directory / "inventory.yml").write_text(yaml.safe_dump(inventory, sort_keys=False))


def turn(count: int, program: Sequence[str | Path] = (process.GPUFAB,)) -> dict[str, Cost]:
    """Each command once, starting from blank nodes."""
    context = multiprocessing.get_context("spawn")
    control, server_end = context.Pipe()
    server = context.Process(target=simulated_nodes.serve, args=(count, server_end))
    server.start()
    server_end.close()
    costs = {}
    try:
        with tempfile.TemporaryDirectory() as directory:
            _write_project(Path(directory), control.recv())
            for name, arguments in _COMMANDS.items():
                usage = process.run([*program, *arguments], Path(directory))
                require(usage.code == 0, f"{name} ended with {usage.code}:\n{usage.output}")
                control.send(None)
                sent, received = (size / 1000 / count for size in control.recv())
                figures = (1000 * usage.cpu / count, usage.megabytes, sent, received)
                costs[name] = Cost(*(round(figure, 1) for figure in figures))
    finally:
        server.kill()
        server.join()
    return costs


def measure(runs: int) -> Iterator[Figure]:
    few, many = in_turns({f"{count} hosts": functools.partial(turn, count) for count in (_FEW, _MANY)}, runs).values()
    for name in _COMMANDS:
        for field, (title, unit, most) in _ROWS.items():
            ours, theirs = ([getattr(costs[name], field) for costs in side] for side in (many, few))
            if all(theirs):  # `run` starts no agent, so nothing counts its bytes
                yield Figure(f"{title}, {_MANY:,} hosts, {name}", f"{_FEW} hosts", ours, theirs, most, unit)
        peaks = [costs[name].megabytes for costs in many]
        yield Figure(f"Memory, {_MANY:,} hosts, {name}", "the limit", peaks, [_MOST_MEGABYTES], 1, "MB")
