"""What the torch examples share: a small regression problem, its checkpoints and the training loop.

The model is tiny so that dozens of ranks fit on a laptop. This runs on Python 3.8 and torch 1.9 and later,
and needs nothing but torch.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import io
import math
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist

# DDP would import this later, and its default arguments would then keep the process group alive for good.
# Gloo's threads would outlive destroy_process_group(), and sometimes abort the process as Python exits.
import torch.distributed.nn

FEATURES = 16
BATCH = 32
BATCHES_PER_EPOCH = 64
MOMENTUM = 0.8
CHECKPOINT = "checkpoint.pt"
STOPPED = 128 + signal.SIGTERM


class Ranks(Protocol):
    """The processes of one job, as torch.distributed or Horovod joins them."""

    rank: int
    size: int
    device: torch.device

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor."""

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in rank order."""


class TorchRanks:
    def __init__(self) -> None:
        self.device = choose_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.broadcast(tensor, src=0)
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor)
        # If Gloo's thread were the last to hold these, old torch could deadlock when it shuts that thread down.
        self._held = (tensor, gathered)
        return torch.stack(gathered)


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=_positive, default=20, help="train until this step (default: 20)")
    parser.add_argument("--checkpoint-every", type=_positive, default=10, metavar="STEPS", help="(default: 10)")
    parser.add_argument(
        "--report-every", type=_positive, metavar="STEPS", help="(default: a tenth of the steps, at most 100)"
    )
    parser.add_argument(
        "--pause", type=_seconds, default=0.0, metavar="SECONDS", help="sleep in each step, to imitate a real model"
    )
    parser.add_argument("--lr", type=float, default=0.02, help="learning rate (default: 0.02)")
    parser.add_argument(
        "--output",
        type=Path,
        default=os.environ.get("GPUFAB_CHECKPOINTS") or "outputs",
        help="directory for the checkpoint (default: $GPUFAB_CHECKPOINTS, or ./outputs)",
    )
    parser.add_argument(
        "--resume", action="store_true", default=True, help="resume from the directory's checkpoint (default)"
    )
    parser.add_argument("--no-resume", action="store_false", dest="resume", help="start from step 0")
    options = parser.parse_args()
    options.report_every = options.report_every or min(max(options.steps // 10, 1), 100)
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def choose_device(local_rank: int) -> torch.device:
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    if int(os.environ.get("GPUFAB_GPUS", "0")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        torch.cuda.init()  # raises with the reason; a job that has GPUs must not train on CPUs
    # Ranks share the cores; a pool of threads in each would only fight the others.
    torch.set_num_threads(1)
    return torch.device("cpu")


def new_model() -> torch.nn.Module:
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers)


@functools.lru_cache(maxsize=1)
def data_set() -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets, the same on every rank and in every run."""
    inputs = torch.randn(BATCHES_PER_EPOCH * BATCH, FEATURES, generator=torch.Generator().manual_seed(0))
    return inputs, inputs @ torch.linspace(-0.5, 0.5, FEATURES).unsqueeze(1)


def start(ranks: Ranks, options: argparse.Namespace) -> tuple[torch.nn.Module, torch.optim.Optimizer, int]:
    """The model, its optimizer and the number of steps already taken: the same on every rank."""
    torch.manual_seed(0)
    model = new_model().to(ranks.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr, momentum=MOMENTUM)

    # Without a checkpoint, every rank starts from rank 0's fresh state.
    saved = read_checkpoint(ranks, options, CHECKPOINT) or _broadcast_bytes(ranks, _serialize(model, optimizer, 0))
    state = torch.load(io.BytesIO(saved), map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    for group in optimizer.param_groups:
        group["lr"] = options.lr
    if ranks.rank == 0 and state["step"]:
        say(f"resumed from step {state['step']}")
    return model, optimizer, state["step"]


def read_checkpoint(ranks: Ranks, options: argparse.Namespace, name: str) -> bytes:
    """The file to resume from, or nothing. The directory may be on rank 0's node alone, so no other rank looks."""
    path = options.output / name
    return _broadcast_bytes(ranks, path.read_bytes() if ranks.rank == 0 and options.resume and path.exists() else b"")


def train(
    ranks: Ranks,
    options: argparse.Namespace,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    done: int,
) -> bool:
    """Take the steps after `done`, and return False if SIGTERM ended that early.

    Either `model` or `optimizer` is wrapped to average the gradients.
    """
    bare = getattr(model, "module", model)  # DistributedDataParallel keeps the model it wraps there.
    signals: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _frame: signals.append(number))
    for step in range(done + 1, options.steps + 1):
        inputs, targets = _batch(ranks, step)
        _seed_dropout(ranks, step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        time.sleep(options.pause)

        last = step == options.steps
        # The signal reaches ranks in different steps, and one that left alone would break the others' next sum.
        stopping = not last and _on_any_rank(ranks, bool(signals))
        if ranks.rank == 0 and (last or step == done + 1 or step % options.report_every == 0):
            report(bare, step, ranks.device)
        if ranks.rank == 0 and (last or stopping or step % options.checkpoint_every == 0):
            write_atomically(options.output / CHECKPOINT, _serialize(bare, optimizer, step))
        if stopping:
            # Python drops its handlers as it exits, and this rank's own signal may still be on its way.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if ranks.rank == 0:
                say(f"saved step {step}")
            # A launcher may kill every rank once the first has exited, so all wait for the checkpoint.
            _on_any_rank(ranks, True)
            return False
    signal.signal(signal.SIGTERM, previous)
    return True


def report(model: torch.nn.Module, step: int, device: torch.device) -> None:
    """Print the loss over the whole data set without dropout: that of one batch is too noisy to show progress."""
    inputs, targets = data_set()
    model.eval()
    with torch.no_grad():
        loss = torch.nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
    model.train()
    say(f"step {step} loss {loss.item():.6f}")


def compare_weights(ranks: Ranks, model: torch.nn.Module) -> int:
    """Print this rank's weights as a digest, and return the exit code: 0 if every rank has the same."""
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    digest = hashlib.sha256(repr(weights.tolist()).encode()).digest()
    say(f"rank {ranks.rank} of {ranks.size} on {socket.gethostname()}: weights {digest.hex()[:16]}")
    digests = ranks.gather(_tensor_of(digest, ranks.device)).tolist()
    differing = [str(rank) for rank, other in enumerate(digests) if other != digests[0]]
    if differing and ranks.rank == 0:
        print(f"the weights of rank {', '.join(differing)} differ from rank 0's", file=sys.stderr, flush=True)
    return 1 if differing else 0


def _batch(ranks: Ranks, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of the step. Ranks take the batches of each shuffled epoch in turn.

    It depends only on step, rank and size, so a resumed run sees what an undisturbed one would have.
    """
    epoch, place = divmod(_batch_number(ranks, step), BATCHES_PER_EPOCH)
    inputs, targets = data_set()
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
    chosen = order[place * BATCH : (place + 1) * BATCH]
    return inputs[chosen].to(ranks.device), targets[chosen].to(ranks.device)


def _batch_number(ranks: Ranks, step: int) -> int:
    return (step - 1) * ranks.size + ranks.rank


def _seed_dropout(ranks: Ranks, step: int) -> None:
    """Seeded anew for each batch, so that a checkpoint needs no generator state of any rank."""
    # Not torch.manual_seed, which without a GPU queues a call for CUDA each time, for ever in old torch.
    seed = torch.cuda.manual_seed if ranks.device.type == "cuda" else torch.default_generator.manual_seed
    seed(_batch_number(ranks, step))


def _on_any_rank(ranks: Ranks, condition: bool) -> bool:
    return bool(ranks.gather(torch.tensor([float(condition)], device=ranks.device)).sum().item())


def _serialize(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> bytes:
    buffer = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, buffer)
    return buffer.getvalue()


def write_atomically(path: Path, content: bytes) -> None:
    """A kill or a power cut at any moment leaves the old file or the new one, whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def _broadcast_bytes(ranks: Ranks, content: bytes) -> bytes:
    length = ranks.broadcast(torch.tensor([len(content)], device=ranks.device)).item()
    if not length:
        return b""
    return bytes(ranks.broadcast(_tensor_of(content.ljust(length)[:length], ranks.device)).tolist())


def _tensor_of(content: bytes, device: torch.device) -> torch.Tensor:
    return torch.tensor(list(content), dtype=torch.uint8, device=device)


def say(line: str) -> None:
    """One write per line, so that the lines of ranks that share a pipe do not mix."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()
