"""int8 and int4 on the CPU, and the quantizer that every backend shares."""

import numpy as np
import pytest

import pipeline
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import load_reference
from pipeline.evaluation.reference.rounding import round_weights
from pipeline.models.hub import open_folder
from pipeline.models.weights import weight_files
from pipeline.quant import quantize
from tests import tiny
from tests.models.test_adapters import adapt
from tests.models.test_families import CPU_BACKENDS, LONG
from tests.tiny import FAMILIES

WEIGHT = np.random.default_rng(0).standard_t(5, (70, 100)).astype(np.float32)


def restored(weight, bits, **how):
    levels, scales, zeros = quantize(weight, bits, 32, **how)
    assert levels.max() < 2**bits
    whole = (levels.astype(np.float32) - zeros[..., None]) * scales[..., None].astype(np.float32)
    return whole.reshape(len(weight), -1)[:, : weight.shape[1]]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("grid", ["offset", "signed", "positive"])
def test_rounding_errs_by_no_more_than_a_step(bits, grid):
    step = np.abs(WEIGHT).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    assert (np.abs(restored(WEIGHT, bits, grid=grid, search=False) - WEIGHT) <= step).all()


def test_a_search_and_zero_points_each_lessen_the_error():
    ways = [("signed", False), ("signed", True), ("offset", True)]
    errors = [np.square(restored(WEIGHT, 4, grid=grid, search=search) - WEIGHT).sum() for grid, search in ways]
    assert errors[0] > errors[1] > errors[2]


@pytest.mark.parametrize("search", [False, True])
def test_tensorrts_scales_are_positive_even_for_zeros_and_in_float16(search):
    weight = np.concatenate([np.zeros((1, 100)), 1e-9 * WEIGHT[:1], -np.abs(WEIGHT)]).astype(np.float32)
    assert (quantize(weight, 4, 32, grid="positive", search=search, scale_type=np.float16).scales > 0).all()


def errors(model, *overrides):
    """How far the engine's logits are from the model's, and from those of the reference with rounded weights."""
    with pipeline.load([model.override, "limits.max_seq_len=64", *overrides]) as engine:
        (scored,) = engine.score([LONG[:48]], logits=True)
    spec, files = engine.plan.engine, weight_files(open_folder(str(model.path)))
    reference = load_reference(
        ReferenceRequest(str(model.path), files, engine.plan.source.adapter, spec.model.variant, "float32", {})
    )
    round_weights(reference, spec, spec.quantization)
    expected = [each.logits(LONG[:48])[:-1] for each in (model, tiny.Tiny(model.path, reference))]
    return [np.linalg.norm(scored.logits - logits) / np.linalg.norm(logits) for logits in expected]


@pytest.mark.parametrize(("name", "layout"), list(zip(FAMILIES, ["tp2", "tp1", "pp2"] * 4, strict=True)))
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.sample("numba-llama-")
def test_every_family_runs_in_int8_and_int4(family, name, layout, backend):
    """Unrelated logits would be 1.4 apart."""
    (wide, _), (narrow, unexplained) = (
        errors(family(name), f"backend={backend}", f"parallel={layout}", f"dtype={dtype}") for dtype in ("int8", "int4")
    )
    assert 1e-4 < wide < 0.08
    assert wide < narrow < 0.6
    assert unexplained < wide  # only the activations' rounding is left


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "settings", "adapted"),
    [
        ("llama_tied", ["dtype=int4", "parallel.tp=3"], ["embed_tokens", "o_proj"]),
        ("gpt2", ["dtype=int4", "parallel=tp2", "dtype.method=round"], None),
        ("llama", ["dtype=int8", "parallel=tp2"], None),
    ],
)
@pytest.mark.long
def test_the_rounded_reference_equals_an_engine_that_rounds_only_weights(
    machine, family, tmp_path, name, settings, adapted
):
    machine(*["l4"] * 3)
    if adapted:
        settings = [*settings, f"model.adapter={adapt(family(name), tmp_path / 'lora', target_modules=adapted).path}"]
    from_float, from_rounded = errors(family(name), "backend=tensorrt", "dtype.compute=float32", *settings)
    assert from_rounded < 1e-4 < 1e-2 < from_float


@pytest.mark.long
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_the_default_int4_beats_plain_rounding_where_a_rank_has_half_a_group(tmp_path, backend):
    model = tiny.native(tmp_path, "llama", intermediate_size=96)
    asked = [f"backend={backend}", "dtype=int4", "dtype.group_size=32", "parallel=tp2"]
    assert errors(model, *asked)[0] < 0.85 * errors(model, *asked, "dtype.method=round")[0]
