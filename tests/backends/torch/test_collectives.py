"""The collectives alone, between real ranks. Run as a module, this file is one of those ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from pipeline.backends.torch.collectives import Collectives, gather_columns, join_stage, open_store
from pipeline.runtime.world import World
from pipeline.spec.launch import Launch
from pipeline.spec.model import Layout
from pipeline.system.mpi import local_launcher

ROOT = Path(__file__).parents[3]
LAUNCH = Launch(command=(), env={}, threads=1, stall_timeout_s=60, ranks_per_host=1)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def replayed(function, tensor):
    """Returns function(tensor). On a GPU it comes from a CUDA graph that was captured on other values."""
    if not tensor.is_cuda:
        return function(tensor)
    static = torch.zeros_like(tensor)
    function(static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = function(static)
    static.copy_(tensor)
    graph.replay()
    return output


def listening():
    return sorted({each.laddr.ip for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"})


def one_rank(device_type, tp, pp):
    """Each rank starts from [[r], [10 r]], with r its rank plus one. It writes down what it ends with."""
    layout = Layout(tp=tp, pp=pp)
    world = World(layout)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", world.local_rank)
        torch.cuda.set_device(device)
    loading = SimpleNamespace(world=world, engine=SimpleNamespace(parallel=layout), plan=SimpleNamespace(launch=LAUNCH))
    collectives = Collectives(loading, device)

    def summed(tensor):
        collectives.all_reduce(tensor)
        return tensor

    seen = []
    for dtype in DTYPES:
        own = torch.tensor([[1], [10]], dtype=dtype, device=device) * (world.rank + 1)
        received = torch.zeros_like(own)
        if world.rank >= tp:
            collectives.receive(received)
        if world.rank + tp < world.size:
            collectives.send_next(own)
        results = [replayed(summed, own.clone()), replayed(collectives.all_gather, own), received]
        seen.append([each.tolist() for each in results])
    report = {"seen": seen, "listening": listening(), "waiting": world.waiting}
    Path(f"rank{world.rank}.json").write_text(json.dumps(report))


def group_of_one():
    """All of NCCL that one GPU can show: it starts, keeps to loopback, and can be captured."""
    world = SimpleNamespace(
        layout=Layout(tp=1, pp=1), rank=0, gather_on_host=lambda own: [own], stage_broadcast=lambda own: own
    )
    join_stage(open_store(world, LAUNCH), world, torch.device("cuda", 0))

    def step(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        return gather_columns(doubled) + 1

    seen = [replayed(step, torch.tensor([[1, 2], [3, 4]], dtype=dtype, device="cuda")).tolist() for dtype in DTYPES]
    Path("rank0.json").write_text(json.dumps({"seen": seen, "listening": listening(), "backend": dist.get_backend()}))


def reports(ranks, *arguments):
    launcher, env = local_launcher(ranks)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    words = [*launcher, sys.executable, "-m", "tests.backends.torch.test_collectives", *map(str, arguments)]
    subprocess.run(words, env=os.environ | env | {"PYTHONPATH": path}, check=True, timeout=300)
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(ranks)]


def only_on_loopback(report):
    return set(report["listening"]) <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("device_type", "pp"),
    [pytest.param("cpu", 2, marks=pytest.mark.long), pytest.param("cuda", 1, marks=pytest.mark.gpu)],
)
def test_each_stage_sums_and_gathers_its_own_ranks_and_hands_on(device_type, pp):
    if device_type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first_stage = [[[3], [30]], [[1, 2], [10, 20]]]
    second_stage = [[[7], [70]], [[3, 4], [30, 40]]]
    expected = [
        [*first_stage, [[0], [0]]],
        [*first_stage, [[0], [0]]],
        [*second_stage, [[1], [10]]],
        [*second_stage, [[2], [20]]],
    ]
    for rank, report in enumerate(reports(2 * pp, device_type, 2, pp)):
        assert report["seen"] == [expected[rank]] * len(DTYPES)
        assert report["listening"]
        assert only_on_loopback(report)
        assert not report["waiting"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and PyTorch for CUDA")
def test_nccl_starts_on_loopback_and_replays_in_a_cuda_graph():
    [report] = reports(1)
    assert report["backend"] == "nccl"
    assert report["seen"] == [[[3, 5], [7, 9]]] * len(DTYPES)
    assert only_on_loopback(report)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        group_of_one()
    else:
        one_rank(sys.argv[1], *map(int, sys.argv[2:]))
