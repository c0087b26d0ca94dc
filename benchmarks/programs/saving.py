"""Trains for two minutes, saves a checkpoint early in each, and says how long a step took, without the saves."""

import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the process group exists: see trainer/training.py

SAVES = (5, 65)
SECONDS = 125

torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
state = torch.rand(int(sys.argv[1]) * 250_000) if dist.get_rank() == 0 else None
batch, times, cpu_times, saved, start = torch.ones(256, 512), [], [], 0, time.monotonic()
elapsed = torch.zeros(1)
while elapsed < SECONDS:
    began, cpu_before = time.monotonic(), time.thread_time()
    model(batch).sum().backward()
    elapsed[0] = time.monotonic() - start
    dist.broadcast(elapsed, 0)
    if saved:
        times.append(time.monotonic() - began)
        cpu_times.append(time.thread_time() - cpu_before)
    if saved < len(SAVES) and elapsed > SAVES[saved]:
        saved += 1
        if state is not None:
            torch.save(state, f"checkpoint-{saved}.pt")
if dist.get_rank() == 0:
    print(f"step: {1000 * statistics.mean(times):.3f} ms, CPU {1000 * statistics.mean(cpu_times):.3f} ms", flush=True)
del model  # it keeps Gloo's threads alive, and they may abort the process as Python exits
dist.barrier()
dist.destroy_process_group()
sys.exit(3)  # a job that succeeds drops its replica, which is the proof that one was made
