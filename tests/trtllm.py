"""A machine with four L4s, Debian's Open MPI and the stand-in for TensorRT-LLM in standins/trtllm."""

import importlib.metadata
import json
import os
import shlex
import shutil
import string
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import pytest

import pipeline
from tests import tiny
from tests.tiny import PROMPTS

STANDIN = Path(__file__).parent / "standins" / "trtllm"
NEW_TOKENS = 12
# Heads of 32, and widths in multiples of 64: the least that TensorRT-LLM's kernels take.
WIDE = {"hidden_size": 192, "intermediate_size": 128}
_FAMILIES = tiny.EVERY_FAMILY | {
    "gpt_neox": partial(tiny.gpt_neox, intermediate_size=768),
    "qwen3_moe": partial(tiny.VARIED["qwen3_moe"], mlp_only_layers=[]),
    **{name: partial(tiny.VARIED[name], head_dim=32) for name in ("gemma2", "gemma3_text", "glm")},
    "qwen3": lambda path: tiny.native(path, "qwen3", head_dim=48),
    "gpt2": lambda path: tiny.native(path, "gpt2", n_embd=192),
    "chatglm2": lambda path: tiny.chatglm(path, 2, rope_ratio=4, head_size=32),
    "chatglm3": lambda path: tiny.chatglm(path, 3, rope_ratio=4, head_size=32),
}
# Those of tiny.VARIED that the engine flow has.
VARIED = ("gemma2", "gemma3_text", "phi3", "gpt_neox", "glm", "granite", "mixtral", "qwen3_moe")
_PROGRAMS = {
    "python3": "",
    "trtllm-build": "-m tensorrt_llm.build",
    "trtllm-serve": "-c 'from tensorrt_llm.llmapi import serve; serve()'",
}


class Toolchain:
    def __init__(self, folder, monkeypatch):
        self.bin, self._packages = folder / "bin", folder / "packages"
        self.bin.mkdir(parents=True)
        self._packages.mkdir()
        for name, arguments in _PROGRAMS.items():
            (self.bin / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            (self.bin / name).chmod(0o755)
        (self.bin / "mpirun").symlink_to(shutil.which("mpirun.openmpi"))
        for path in (STANDIN, self._packages):
            monkeypatch.syspath_prepend(path)
            monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
        monkeypatch.setenv("PATH", str(self.bin), prepend=os.pathsep)
        monkeypatch.setenv("MPI4PY_LIBMPI", "libmpi.so.40")
        monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "1")
        monkeypatch.setenv("OMPI_MCA_ess_singleton_isolated", "1")  # a lone rank then starts no daemon
        monkeypatch.setenv("OMPI_MCA_btl", "^tcp")
        self._monkeypatch = monkeypatch
        self.install("1.2.1")

    def allow_spawning(self):
        """For `LLM` with several ranks. Open MPI 4 needs its daemon for that, and TCP, here on loopback."""
        for name in ("ess_singleton_isolated", "btl"):
            self._monkeypatch.delenv(f"OMPI_MCA_{name}")
        for name in ("btl", "oob"):
            self._monkeypatch.setenv(f"OMPI_MCA_{name}_tcp_if_include", "lo")

    def install(self, version, name="tensorrt_llm"):
        (info := self._packages / f"{name}.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        importlib.metadata.MetadataPathFinder().invalidate_caches()

    def build(self, model, *overrides, flags=(), name="engine"):
        """An engine as its user builds one: by hand, and so with no manifest."""
        converted = pipeline.run([model.override, "backend=trtllm", "dtype=fp32", *overrides], until="convert")
        checkpoint = converted.stages["convert"].path
        flags = ["--max_batch_size", "8", *flags]  # the default is too much for float32
        subprocess.run(["trtllm-build", "--checkpoint_dir", checkpoint, "--output_dir", name, *flags], check=True)
        return Path(name)


@pytest.fixture
def toolchain(machine, tmp_path, monkeypatch):
    if not shutil.which("mpirun.openmpi"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's openmpi-bin")
    machine("l4", "l4", "l4", "l4")
    return Toolchain(tmp_path / "toolchain", monkeypatch)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """In place of the usual fixture, as is the next: models that TensorRT-LLM can build."""

    def make(name):
        with patch.dict(tiny.SHAPE, WIDE):
            return _FAMILIES[name](tmp_path_factory.mktemp(name))

    return cache(make)


@pytest.fixture(scope="session")
def llama(family):
    return family("llama")


def short_run(model, backend="trtllm"):
    """Overrides for PROMPTS, in float32 so that tokens can equal transformers'."""
    Path("prompts.json").write_text(json.dumps(PROMPTS))
    settings = ["dtype=fp32", "prompts.file=prompts.json", f"generation.max_new_tokens={NEW_TOKENS}"]
    return [model.override, f"backend={backend}", *settings]


def assert_tokens_equal(rows, model, **settings):
    assert len(rows) == len(PROMPTS)
    for row in rows:
        assert tuple(row["token_ids"]) == model.generate(row["prompt_token_ids"], NEW_TOKENS, **settings)


def straddling(model):
    """A prompt, and a stop string whose two tokens are the prompt's last and the answer's first."""
    words = tiny.Tokenizer.from_file(str(model.path / "tokenizer.json"))
    for prompt in string.ascii_letters:
        ids = words.encode(prompt).ids
        pair = [ids[-1], *model.generate(ids, 1)]
        if (stop := words.decode(pair)).isalpha() and words.encode(stop).ids[1:] == pair:
            return prompt, stop
    raise AssertionError("the model has no such answer")
