import gc
import json
import os
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# lm-eval would fork a pool, and wait for ever for a worker that has inherited this process's handler of SIGTERM.
os.environ["DISABLE_MULTIPROC"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and tests run side by side

import pytest

from pipeline.backends import get_backend
from pipeline.cli.main import main
from pipeline.errors import Failed, Refused
from pipeline.forecast import cpu
from pipeline.spec.forecast import PROBED_ROWS, CpuKernel, Probed
from pipeline.system.host import host_cores
from tests import tiny as tiny_models
from tests.machines import machine as machine
from tests.vllm import any_vllm as any_vllm
from tests.vllm import real_vllm as real_vllm
from tests.vllm import standin_vllm as standin_vllm
from tests.vllm import vllm_starts as vllm_starts

ROOT = Path(__file__).parents[1]

# Every test and every process shares the compiled kernels, whatever its own HOME or XDG_CACHE_HOME.
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / ".pytest_cache" / "numba")

# A shell's background job ignores Ctrl-C, and so would every command that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def workplace(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in an empty folder. Only slow tests see the hub and the user's downloads."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "user-cache"))
    from huggingface_hub import constants

    slow = request.node.get_closest_marker("slow")
    hub_cache = constants.HF_HUB_CACHE if slow else str(tmp_path / "hub")
    monkeypatch.setenv("HF_HUB_CACHE", hub_cache)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub_cache)
    if not slow:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


class ReferenceHere(nullcontext):
    """The reference's own code, in this process, which has spent the five seconds that importing torch takes."""

    def __init__(self, function, argument, name, log, env):
        super().__init__(self)
        log.touch()
        self.recv = lambda: pkgutil.resolve_name(function)(argument, None)


@pytest.fixture(autouse=True)
def reference_here(request, monkeypatch):
    """It has a process of its own in slow tests, and wherever the command does."""
    if not any(map(request.node.get_closest_marker, ("slow", "gpu"))):
        monkeypatch.setattr("pipeline.evaluation.reference.SubprocessCall", ReferenceHere)
        monkeypatch.setattr("pipeline.models.inventory.meta_device.build_in_child", _meta_model_here)


def _meta_model_here(config_json):
    """Builds transformers' model in this process, and fails as the child would."""
    try:
        return pkgutil.resolve_name("pipeline.models.inventory.meta_child:build")(config_json)
    except Exception as error:
        raise Failed(repr(error)) from None


@pytest.fixture(autouse=True)
def reference_on_the_cpu(request, monkeypatch):
    """A CUDA build of torch cannot use a stand-in's GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("pipeline.evaluation.checks.agreement.memory.torch_cuda_version", lambda: None)


class ProbeHere(nullcontext):
    """Times of the size that a probe finds, without its seconds."""

    busy = False

    def __init__(self, function, argument, name, log, env):
        super().__init__(self)
        products, overheads = tuple(1e-10 + 1e-11 * rows for rows in PROBED_ROWS), (1e-4, 1e-6, 1e-10, 1e-11)
        self.recv = lambda: [Probed(products if each else overheads, self.busy, time.time()) for each in argument[0]]


@pytest.fixture(scope="session", autouse=True)
def probed_already(tmp_path_factory):
    """No test waits for a probe of this machine. Commands in other processes find the usual ones remembered."""
    libraries = {"numba": {}, "onnxruntime": {"onnxruntime": version("onnxruntime")}}
    kernels = [CpuKernel(bits) for bits in (32, 16, 12)]
    kernels += [CpuKernel(8, 32), CpuKernel(4, 32), CpuKernel(4, 32, zero_points=True)]
    with pytest.MonkeyPatch.context() as session:
        session.setattr(cpu, "SubprocessCall", ProbeHere)
        session.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "user-cache"))
        for name, library_versions in libraries.items():
            backend = get_backend(name)
            versions = backend.builder.versions | library_versions
            for threads in range(1, host_cores() + 1):
                cpu.probe_results(backend.runner.cpu_probe, versions, kernels, threads, may_probe=True)
        yield


@pytest.hookimpl(tryfirst=True)  # before -m picks
def pytest_collection_modifyitems(items):
    for item in items:
        if (sample := item.get_closest_marker("sample")) and not re.search(sample.args[0], item.callspec.id):
            item.add_marker("long")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name) is a tiny model that tests share, and so must not change."""
    return cache(lambda name: tiny_models.EVERY_FAMILY[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def llama(family):
    return family("llama")


@pytest.fixture
def own_llama(llama, tmp_path):
    """A copy that the test may change."""
    return replace(llama, path=Path(shutil.copytree(llama.path, tmp_path / "llama")))


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def result(self):
        return json.loads(Path("outputs/latest/result.json").read_text())

    @property
    def rows(self):
        return [json.loads(line) for line in Path("outputs/latest/generations.jsonl").read_text().split("\n")[:-1]]

    @property
    def statuses(self):
        return [stage["status"] for stage in self.result["stages"].values()]


@pytest.fixture
def cli(capfd):
    """The command's own entry point, called in this process to save a second of imports."""

    def call(*words, code=0):
        capfd.readouterr()
        outcome = Outcome(main([str(word) for word in words]), *capfd.readouterr())
        assert outcome.code == code, outcome.out + outcome.err
        return outcome

    return call


@pytest.fixture
def refusal(cli):
    """What the command says when it refuses, having checked that it did no work."""

    def call(*words):
        before = sorted(Path().glob("outputs/*/*/*"))
        outcome = cli(*words, code=2)
        assert outcome.err.startswith("Refused: ")
        assert sorted(Path().glob("outputs/*/*/*")) == before
        return outcome.err

    return call


@pytest.fixture
def refused(refusal, monkeypatch):
    """refused(*words) returns the problems that the command printed, as data. See tests/problems.py."""
    printed = []
    to_text = Refused.__str__

    def record(error):
        printed.append(error)
        return to_text(error)

    monkeypatch.setattr(Refused, "__str__", record)

    def call(*words):
        printed.clear()
        stderr = refusal(*words)
        assert to_text(printed[-1]).partition("\n")[0] in stderr
        return list(printed[-1].details)

    return call


def command(*words, code=0, executable=(sys.executable, "-m", "pipeline"), **how):
    """The command in a process of its own."""
    done = subprocess.run([*executable, *map(str, words)], capture_output=True, text=True, timeout=900, **how)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return Outcome(done.returncode, done.stdout, done.stderr)
