"""The twenty resources, with 40 ms between the controller and the hosts, as over a VPN."""

from collections.abc import Iterator

from benchmarks import resources
from benchmarks.figures import Figure


def measure(runs: int) -> Iterator[Figure]:
    return resources.measure(runs, round_trip_ms=40)
