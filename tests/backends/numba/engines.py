"""Tiny engines for this backend, and runs of them in another process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch

import pipeline
from pipeline.backends.numba.weights import MappedWeights
from tests import tiny
from tests.conftest import ROOT


def built(model, *overrides):
    """Builds an engine, and returns its plan."""
    words = [model.override, "backend=numba", "evaluate=none", *overrides]
    pipeline.run(words, until="build")
    return pipeline.plan(words)


def rounded_to(dtype, model):
    """Rounds the model's weights to a 16-bit type, saves them in float32, and returns the model."""
    for weight in model.model.parameters():
        weight.data = weight.data.to(dtype).float()
    model.model.save_pretrained(model.path)
    return tiny.Tiny(model.path, model.model)


def with_outliers(model):
    """Rounds the model to bfloat16, with a few weights of each matrix too small for 12 bits, and returns the model."""
    for weight in model.model.parameters():
        if weight.ndim > 1:
            values = weight.data.view(-1)
            values[1000::9001] = 0
            values[2000::9001] *= 2.0**-14
            values[3000::9001] *= 2.0**-90
    return rounded_to(torch.bfloat16, model)


def matrix_formats(plan):
    """Returns the types in which a built engine's first rank has its matrices."""
    matrices = MappedWeights(Path(plan.stages["build"].path) / "rank0").matrices
    return {part.format.dtype for parts in matrices.values() for part in parts}


def logits_from_subprocess(plans, python=(sys.executable,), **variables):
    """Returns `sample_logits` of each named plan, from a process with these variables that must exit cleanly."""
    folder = Path(mkdtemp(dir="."))
    for name, plan in plans.items():
        (folder / f"{name}.plan").write_bytes(pickle.dumps(plan))
    env = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    words = [*python, "-m", "tests.backends.numba.steps", folder]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}: {done.stderr}"
    return {name: np.load(folder / f"{name}.npy") for name in plans}
