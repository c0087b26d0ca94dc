"""Says when its first all-reduce is done, and then how long a step of training takes."""

import statistics
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the process group exists: see trainer/training.py

torch.set_num_threads(1)
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"first all-reduce: {int(total)}", flush=True)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))))
batch, times = torch.ones(256, 512), []
for _ in range(120):
    began = time.monotonic()
    model(batch).sum().backward()
    times.append(time.monotonic() - began)
if dist.get_rank() == 0:
    print(f"step: {1000 * statistics.mean(times[20:]):.2f} ms", flush=True)
del model  # it keeps Gloo's threads alive, and they may abort the process as Python exits
dist.barrier()
dist.destroy_process_group()
