"""Each test of the torch backend is written once, and runs on the CPU and, under the `gpu` mark, on CUDA."""

import gc

import pytest
import torch

from pipeline.runtime.world import World
from pipeline.spec.work import GenerateOutput, ScoreOutput
from pipeline.worker.rank import load_engine

ON_THE_CPU = ("backend=torch", "launch.threads=1", "hardware=cpu")
# Tests share one GPU, and the KV cache would otherwise take all that is free.
ON_THE_GPU = ("backend=torch", "launch.threads=1", "limits.kv_cache_tokens=8192", "limits.max_batch_size=8")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def torch_backend(request):
    """The overrides that pick the backend and the device."""
    if request.param == "cpu":
        return ON_THE_CPU
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU and PyTorch for CUDA")
    return ON_THE_GPU


class RankHere:
    """One rank's own runtime, in this process, which has already spent the seconds that importing torch takes."""

    world_size, crash = 1, None

    def __init__(self, plan):
        self.runtime = load_engine(plan, 0, World(plan.engine.parallel))
        self.runtime.warm_up()
        self.finished = []  # every answer so far, with its counts of cached and guessed tokens
        self._tickets = 0

    def answers(self, requests):
        first = self._tickets
        for request in requests:
            self.runtime.submit(self._tickets, request)
            self._tickets += 1
        while self.runtime.busy:
            for ticket, answer in self.runtime.step():
                assert isinstance(answer, GenerateOutput | ScoreOutput), answer
                self.finished.append(answer)
                yield ticket - first, answer


@pytest.fixture
def rank_here(monkeypatch):
    """Makes `pipeline.load` run its one rank in this process. Gives the list of those that were started."""
    started = []

    def start(journal, *_):
        started.append(RankHere(journal.plan))
        return started[-1]

    monkeypatch.setattr("pipeline.stages.runner._start_ranks", start)
    yield started
    if torch.cuda.is_available():
        started.clear()
        gc.collect()
        torch.cuda.empty_cache()
