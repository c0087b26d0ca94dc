"""The program of `gpufab burn-in`: checked matrix products on every device, and then all-reduce between devices.

It only measures, and the controller judges. Each result is a line of JSON after the word `burn-in`, printed as soon
as it is known, so that a rank that crashes or hangs later does not take it along.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from trainer import allreduce, training
else:
    import allreduce
    import training

MIB = 1 << 20
REPORT_SECONDS = 10
MEMORY_SHARE = 0.85  # of what is free on a GPU; the rest is for the comparison and for cuBLAS
TOLERANCE = 0.01  # of a row's length. Rounding to half precision gives about 0.0002
ROWS_AT_ONCE = 512
SECONDS_PER_SIZE = 0.2
SLOW_MESSAGE_SECONDS = 0.25  # a message that takes this long fills its link, so no larger one is tried
CHECKED_BYTES = 16 * MIB


class Workload(NamedTuple):
    side: int  # of the square matrices
    dtype: torch.dtype
    backend: str
    message_bytes: list[int]


WORKLOADS = {
    "cuda": Workload(8192, torch.float16, "nccl", [size * MIB for size in (1, 4, 16, 64, 256, 1024)]),
    "cpu": Workload(512, torch.float32, "gloo", [size * MIB for size in (1, 4, 16)]),
}


class Place(NamedTuple):
    node: str
    local_rank: int


class Group(NamedTuple):
    scope: str  # node, rail, pair or all
    rail: int | None
    ranks: list[int]


def report(record: str, **fields: Any) -> None:
    training.say(f"burn-in {json.dumps({'record': record, **fields})}")


def open_device(kind: str, local_rank: int) -> torch.device:
    """A GPU that cannot be used is an error, with CUDA's own words for the cause. CPUs never stand in for it."""
    if kind == "cpu":
        torch.set_num_threads(1)
        return torch.device("cpu")
    try:
        torch.cuda.init()  # unlike is_available(), this says why it fails
        torch.cuda.set_device(local_rank)
        device = torch.device("cuda", local_rank)
        torch.ones(1, device=device).sum().item()
    except (AssertionError, RuntimeError) as error:  # a torch without CUDA raises the first
        sys.exit(f"RuntimeError: burn-in was given GPU {local_rank} of this node and cannot use it: {error}")
    return device


def times_vector(matrix: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    """On the CPU in double precision, a few rows at a time to spare the node's memory."""
    return torch.cat([rows.cpu().double() @ vector for rows in matrix.split(ROWS_AT_ONCE)])


def is_product(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> bool:
    """Freivalds' check: for random signs x, left @ (right @ x) must be product @ x. That takes only n * n steps."""
    signs = torch.randint(0, 2, (len(right),)).double() * 2 - 1
    expected = times_vector(left, times_vector(right, signs))
    errors = (times_vector(product, signs) - expected).abs()
    # The typical entry of `expected` is as large as a row of the product is long. NaN fails the comparison.
    return bool((errors <= TOLERANCE * expected.pow(2).mean().sqrt()).all())


class Products:
    """One product, computed over and over into buffers that fill the device's memory.

    The first is checked by the CPU. The same kernel on the same input gives the same bits, so all others must equal it.
    """

    def __init__(self, device: torch.device) -> None:
        side, dtype = WORKLOADS[device.type].side, WORKLOADS[device.type].dtype
        self.device = device
        self.operations = 2 * side**3
        # Random values switch more transistors than zeros or small integers do, and so draw full power.
        self.left = torch.randn(side, side, device=device, dtype=dtype)
        self.right = torch.randn(side, side, device=device, dtype=dtype)
        self.reference = torch.empty_like(self.left)
        torch.mm(self.left, self.right, out=self.reference)
        self.count = 1
        self.wrong = 0 if is_product(self.left, self.right, self.reference) else 1
        self.buffers = [torch.zeros_like(self.reference) for _ in range(self._room())]

    def _room(self) -> int:
        if self.device.type == "cpu":
            return 8
        free, _ = torch.cuda.mem_get_info(self.device.index)
        return max(int(free * MEMORY_SHARE) // int(self.reference.numel() * self.reference.element_size()), 1)

    def multiply(self) -> float:
        """Fill every buffer, and return the seconds that this took."""
        allreduce.finish(self.device)
        began = time.perf_counter()
        for buffer in self.buffers:
            torch.mm(self.left, self.right, out=buffer)
        allreduce.finish(self.device)
        self.count += len(self.buffers)
        return time.perf_counter() - began

    def compare(self) -> None:
        differs = [(buffer != self.reference).any() for buffer in self.buffers]
        self.wrong += int(torch.stack(differs).sum().item())
        for buffer in self.buffers:
            buffer.zero_()  # or a product that was never written would pass on the last round's values


def run_load(device: torch.device, place: Place, seconds: float) -> None:
    products = Products(device)
    began = reported = time.monotonic()
    multiplying, timed, finished = 0.0, 0, False
    while not finished:
        multiplying += products.multiply()
        timed += len(products.buffers)
        products.compare()
        now = time.monotonic()
        finished = now - began >= seconds
        if finished or now - reported >= REPORT_SECONDS:
            reported = now
            report(
                "load",
                **place._asdict(),
                seconds=now - began,
                products=products.count,
                wrong=products.wrong,
                flops=timed * products.operations / multiplying,
                finished=finished,
            )


def neighbour_turns(ranks: list[int]) -> list[list[list[int]]]:
    """Each rank with the next in a ring, in turns in which no rank has two partners."""
    if len(ranks) < 3:
        return []
    ring = [sorted(pair) for pair in zip(ranks, ranks[1:] + ranks[:1])]
    even = len(ring) - len(ring) % 2
    return [turn for turn in (ring[0:even:2], ring[1:even:2], ring[even:]) if turn]


def schedule(places: list[Place]) -> list[tuple[str, list[Group]]]:
    """The turns, each with a title and the groups that run at the same time. `places` is by rank.

    Rails take turns, since several may share one network card.
    """
    nodes: dict[str, list[int]] = {}
    rails: dict[int, list[int]] = {}
    for rank, place in enumerate(places):
        nodes.setdefault(place.node, []).append(rank)
        rails.setdefault(place.local_rank, []).append(rank)
    turns = [("inside each node", [Group("node", None, ranks) for ranks in nodes.values() if len(ranks) > 1])]
    for rail, ranks in rails.items():
        if len(ranks) > 1:
            turns.append((f"across rail {rail}", [Group("rail", rail, ranks)]))
        for pairs in neighbour_turns(ranks):
            turns.append((f"across rail {rail}", [Group("pair", rail, pair) for pair in pairs]))
    turns.append(("between all ranks", [Group("all", None, list(range(len(places))))]))
    return [(title, groups) for title, groups in turns if groups]


def largest(value: float, device: torch.device, handle: Any) -> float:
    """Over the group, so that all its ranks take the same decision."""
    tensor = torch.tensor([value], dtype=torch.float64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, handle)
    return float(tensor.item())


def sums_correctly(group: Group, device: torch.device, handle: Any, size: int) -> bool:
    """With small integers, whose sum is exact in any order."""
    count = len(group.ranks)
    pattern = (torch.arange(size // 4, device=device) % 251).float()
    total = pattern + group.ranks.index(dist.get_rank())
    dist.all_reduce(total, group=handle)
    is_wrong = not torch.equal(total, pattern * count + count * (count - 1) // 2)
    return not largest(float(is_wrong), device, handle)


def measure(group: Group, device: torch.device, handle: Any, places: list[Place]) -> None:
    for size in WORKLOADS[device.type].message_bytes:
        seconds = largest(allreduce.seconds_each(size, device, SECONDS_PER_SIZE, handle), device, handle)
        if seconds > SLOW_MESSAGE_SECONDS:
            break
    correct = sums_correctly(group, device, handle, min(size, CHECKED_BYTES))
    count = len(group.ranks)
    if dist.get_rank() == group.ranks[0]:
        report(
            "all-reduce",
            scope=group.scope,
            rail=group.rail,
            nodes=list(dict.fromkeys(places[rank].node for rank in group.ranks)),
            ranks=count,
            bytes=size,
            bits=8 * size / seconds * 2 * (count - 1) / count,  # bus bandwidth, as nccl-tests defines it
            correct=correct,
        )


def run_all_reduces(device: torch.device, place: Place) -> None:
    # Ranks wait for their turn over Gloo. Waiting in NCCL would keep the GPUs and links busy that are being measured.
    dist.init_process_group("gloo")
    places = [Place(*fields) for fields in allreduce.gather(tuple(place))]
    for title, groups in schedule(places):
        if dist.get_rank() == 0:
            report("turn", title=title)
        # Every rank must create every group, in the same order.
        handles = [dist.new_group(group.ranks, backend=WORKLOADS[device.type].backend) for group in groups]
        for group, handle in zip(groups, handles):
            if dist.get_rank() in group.ranks:
                measure(group, device, handle, places)
        dist.all_reduce(torch.zeros(1))
    if dist.get_rank() == 0:
        report("end")
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=sorted(WORKLOADS), required=True)
    parser.add_argument("--seconds", type=float, default=600, help="how long to multiply (default: 600)")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        sys.exit("Start burn_in.py with torchrun: gpufab burn-in")
    place = Place(os.environ.get("GPUFAB_NODE", os.uname().nodename), int(os.environ["LOCAL_RANK"]))
    device = open_device(options.device, place.local_rank)
    run_load(device, place, options.seconds)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # NCCL allocates outside torch's cache, which holds most of the memory by now
    run_all_reduces(device, place)
    return 0


if __name__ == "__main__":
    sys.exit(main())
