"""What a plan knows of the type in which backend=numba keeps float32 weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.backends import get_backend
from pipeline.config.schema import ModelSettings
from pipeline.models import opening, resolve
from pipeline.models.folder import Folder
from pipeline.spec.plan import Findings
from tests.tiny import edit_json


def publish_in(model, dtype, *, float32_names=()):
    """Saves the model's tensors again in this type, except for those named. Returns their bytes."""
    file = model.path / "model.safetensors"
    tensors = {name: value if name in float32_names else value.to(dtype) for name, value in load_file(file).items()}
    save_file(tensors, file, metadata={"format": "pt"})
    return sum(tensor.nbytes for tensor in tensors.values())


def planned_dtype(*words):
    return get_backend("numba").weight_dtype(pipeline.plan(words).engine)


def test_a_model_published_in_16_bits_takes_half_when_planned_and_when_given_as_an_engine(cli, own_llama):
    wide = pipeline.plan([own_llama.override])
    publish_in(own_llama, torch.bfloat16)
    narrow = pipeline.plan([own_llama.override])
    assert narrow.ranks[0].memory.weights == pytest.approx(wide.ranks[0].memory.weights / 2, rel=0.02)
    assert (narrow.engine.precision, narrow.forecast.uncalibrated.subject.precision) == ("float32", "bfloat16")
    assert "weights kept in bfloat16" in cli("plan", own_llama.override).out

    cli("build", own_llama.override)
    given = pipeline.plan([f"engine={narrow.stages['build'].path}"])
    assert (given.engine, given.ranks) == (narrow.engine, narrow.ranks)


def test_the_headers_decide_and_one_wide_matrix_is_enough(own_llama):
    edit_json(own_llama.path / "config.json", dtype="bfloat16", torch_dtype="bfloat16")
    assert planned_dtype(own_llama.override) == "float32"
    publish_in(own_llama, torch.float16, float32_names=["model.layers.0.mlp.up_proj.weight"])
    assert planned_dtype(own_llama.override) == "float32"
    publish_in(own_llama, torch.float16)
    assert planned_dtype(own_llama.override) == "float16"
    assert planned_dtype(own_llama.override, "model.weights=random") == "float32"


def test_what_is_known_is_in_no_key_and_an_unknown_type_calibrates_nothing(own_llama, monkeypatch):
    publish_in(own_llama, torch.bfloat16)
    known = pipeline.plan([own_llama.override])
    monkeypatch.setattr(resolve.PublishedWeights, "lossless_dtype", None)
    unknown = pipeline.plan([own_llama.override])
    assert unknown.stages == known.stages
    assert unknown.ranks[0].memory.weights > known.ranks[0].memory.weights
    assert unknown.forecast.uncalibrated is None


@pytest.mark.parametrize(("saved_as", "expected"), [(torch.bfloat16, "bfloat16"), (torch.float32, None)])
def test_before_a_download_the_config_counts_only_if_the_index_agrees(own_llama, monkeypatch, saved_as, expected):
    edit_json(own_llama.path / "config.json", dtype="bfloat16", torch_dtype="bfloat16")
    index = {"metadata": {"total_size": publish_in(own_llama, saved_as)}, "weight_map": {"any": "shard.safetensors"}}
    (own_llama.path / "model.safetensors.index.json").write_text(json.dumps(index))
    files = frozenset({"config.json", "model.safetensors.index.json", "shard.safetensors"})
    monkeypatch.setattr(opening, "open_folder", lambda *_: Folder("org/model", own_llama.path, files, commit="abc"))
    assert resolve.resolve_model(ModelSettings("org/model"), Findings()).lossless_dtype == expected
