"""`explain` on what CUDA and NCCL really print, and on ranks that really hang. Each check's docstring is its title."""

import contextlib
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from provision.diagnose.explain import stacks
from provision.diagnose.explain.files import explain_lines
from provision.diagnose.explain.hangs import HangAnalysis
from tests.node.kit_container import Container, wait_until

IMPORTS = "import datetime, os, time, torch, torch.distributed as dist\n"
# By the kind of finding that each must give.
FAILURES = {
    "gpu-out-of-memory": "torch.empty(1 << 42, device='cuda')",
    "wrong-gpu-number": "torch.cuda.set_device(99)",
    "no-gpu": "os.environ['CUDA_VISIBLE_DEVICES'] = '-1'; torch.ones(1, device='cuda')",
    "device-assert": "torch.nn.Embedding(4, 4).cuda()(torch.tensor([9]).cuda()).sum().item()",
    "probability-range": "torch.nn.BCELoss()(torch.full((4,), 2.0).cuda(), torch.ones(4).cuda()).item()",
    "cuda-after-fork": """
torch.ones(1).cuda()
collate = lambda _: torch.ones(1).cuda()
list(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="fork", collate_fn=collate))
""",
}
JOIN = """
device = "cuda" if int(os.environ["GPUFAB_GPUS"]) else "cpu"
backend = {"cuda": "nccl", "cpu": "gloo"}[device]
dist.init_process_group(backend, timeout=datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 600))))
rank, tensor = dist.get_rank(), torch.ones(1 << 20, device=device)
dist.all_reduce(tensor); tensor.sum().item()
"""
LATE_RANK = "if rank: time.sleep(12); os._exit(0)\ndist.all_reduce(tensor); tensor.sum().item(); time.sleep(30)"
NCCL_FAILURES = {
    "shared-gpu": ("", {"NCCL_HOSTID": "one"}),
    "no-interface": ("", {"NCCL_SOCKET_IFNAME": "=absent0"}),
    "collective-timeout": (LATE_RANK, {"TIMEOUT": "8"}),
    "lost-peer": (LATE_RANK.replace("12", "1"), {}),
}
READY = "open(f'ready-{rank}', 'w').write(str(os.getpid()))\n"
DDP = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).to(device))
def step():
    loss = model(torch.ones(8, 512, device=device)).sum()
    loss.backward()
    model.module.weight.grad.sum().item()
step(); step(); step()
"""
SECOND_GROUP = "group = dist.new_group(); dist.all_reduce(tensor, group=group); tensor.sum().item()\n"
MISMATCH = """
if rank:
    dist.all_reduce(tensor, group=group); tensor.sum().item()
else:
    dist.all_reduce(tensor); tensor.sum().item()
"""


def findings_for(results):
    lines = [
        f"[node{rank + 1} rank {rank}] {line}" for rank, ran in enumerate(results) for line in ran.stdout.splitlines()
    ]
    return explain_lines(lines)


def assert_explained(results_by_kind):
    wrong = []
    for kind, results in results_by_kind.items():
        findings = findings_for(results)
        if [finding.kind for finding in findings[:1]] != [kind]:
            wrong.append("\n".join([f"{kind}: {findings}", *(ran.stdout for ran in results)]))
    assert not wrong, "\n".join(wrong)
    return ", ".join(results_by_kind)


def cuda_failures(runner):
    """`explain` names CUDA's failures"""
    with ThreadPoolExecutor(len(FAILURES)) as pool:
        results = pool.map(lambda code: runner.run_ranks(1, ["-c", IMPORTS + code]), FAILURES.values())
        return assert_explained(dict(zip(FAILURES, results, strict=True)))


def nccl_failures(runner):
    """`explain` names NCCL's failures"""

    def run(case):
        code, variables = case
        return runner.run_ranks(2, ["-c", IMPORTS + JOIN + code], **variables)

    with ThreadPoolExecutor(len(NCCL_FAILURES)) as pool:
        results = pool.map(run, NCCL_FAILURES.values())
        return assert_explained(dict(zip(NCCL_FAILURES, results, strict=True)))


@contextlib.contextmanager
def two_ranks(runner, code):
    with tempfile.TemporaryDirectory() as root:
        container = Container(Path(root))
        (container.work / "program.py").write_text(IMPORTS + JOIN + code)
        container.hide_other_processes()
        try:
            container.serve()
            path = f"{runner.interpreter.parent}:{os.environ['PATH']}"
            for env in runner.environments(2):
                container.start("rank.py", command=["program.py"], **{**env, "GPUFAB_HOME": root, "PATH": path})
            wait_until(lambda: len(list(container.work.glob("ready-*"))) == 2)
            yield container
        finally:
            for ready in container.work.glob("ready-*"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(ready.read_text()), signal.SIGKILL)
            for process in container.processes:
                process.kill()
                process.wait()


def analyse(runner, code):
    with two_ranks(runner, code) as container:
        (container.run / "stacks-test.request").touch()
        answer = container.run / "stacks-test.json"
        wait_until(answer.exists)
        return HangAnalysis("job", [stacks.parse("node1", answer.read_text(), [])], has_stalled=True)


def late_rank(runner):
    """`explain` names the rank that DDP waits for"""
    analysis = analyse(runner, DDP + READY + "if rank: time.sleep(99)\nstep()")
    findings = analysis.findings()
    assert [(finding.kind, finding.cause[:6]) for finding in findings] == [("hang", "rank 1")], analysis.groups
    return findings[0].cause


def mismatch(runner):
    """`explain` finds collectives that do not match"""
    analysis = analyse(runner, SECOND_GROUP + READY + MISMATCH)
    findings = analysis.findings()
    assert [finding.kind for finding in findings] == ["collective-mismatch"], analysis.groups
    return findings[0].cause


def healthy(runner):
    """`explain` finds nothing wrong with ranks that train"""
    analysis = analyse(runner, DDP + READY + "while True: step()")
    assert (analysis.is_advancing, analysis.findings()) == (True, []), analysis.groups
    return "no finding"


HANGS = (late_rank, mismatch, healthy)  # these also run on the CPU, under Gloo
ALL = (cuda_failures, nccl_failures, *HANGS)
