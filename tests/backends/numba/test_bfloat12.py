"""bfloat16 weights lose nothing in 12 bits: the real product of a one-hot row gives each of them back."""

from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import pytest
from ml_dtypes import bfloat16

import pipeline
from pipeline.backends.cpu_probe import narrow_engine
from pipeline.backends.numba import formats, probe, weight_file
from pipeline.backends.numba.activations import Activations, RowSet
from pipeline.backends.numba.weights import MappedWeights
from tests import tiny
from tests.backends.numba.engines import built, matrix_formats, with_outliers
from tests.backends.numba.steps import TOKENS

ENGINE = narrow_engine("numba")
EPS = np.finfo(np.float32).eps


def from_bits(bits):
    """Returns the bfloat16 values that have these bits, in float32."""
    return (np.asarray(bits, np.uint32) << 16).view(np.float32)


def random_weights(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(bfloat16).astype(np.float32)


def multiply(x, matrix, num_experts=1, bias=None):
    """Stores a matrix as the builder does. Returns its format's type, and x times it as [experts, rows, outputs]."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / formats.WEIGHTS_FILE).open("wb") as file:
            earlier = weight_file.append_array(file, [np.arange(5)])
            part = weight_file.append_floats(file, matrix, num_experts)
            if bias is not None:
                part = weight_file.append_bias(file, part, bias)
        index = formats.WeightIndex({"matrix": [part]}, {"earlier": earlier})
        (folder / formats.INDEX_FILE).write_bytes(msgspec.json.encode(index))
        weights = MappedWeights(folder)
    assert weights.tensors["earlier"].tolist() == [0, 1, 2, 3, 4]
    assert part.weights.offset == 64  # an attempt that failed has left nothing behind

    rows = np.tile(x.astype(np.float32), (num_experts, 1))
    batches = np.array([(expert, expert * len(x), (expert + 1) * len(x)) for expert in range(num_experts)])
    row_set = RowSet(len(rows), np.array([len(rows)]), batches, np.array([num_experts]))
    ops = probe._new_ops(ENGINE, weights, probe._new_kv_cache(), threads=2)
    out = ops.linear(Activations(rows, row_set), "matrix")
    ops.program.run()
    return part.format.dtype, out.current().reshape(num_experts, len(x), -1)


def assert_comes_back(matrix, stored_as, num_experts=1):
    """Checks the format, and every weight's value. A sum starts from +0, so -0 comes back as +0 in any format."""
    dtype, products = multiply(np.eye(matrix.shape[1]), matrix, num_experts)
    assert dtype == stored_as
    np.testing.assert_array_equal(np.hstack(products).T, matrix.astype(np.float32))


@pytest.fixture
def any_outliers(monkeypatch):
    """Keeps a matrix in 12 bits, however many outliers it has."""
    monkeypatch.setattr(weight_file, "_MAX_OUTLIER_SHARE", np.inf)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_every_finite_value_at_each_place_in_a_block(any_outliers, dtype):
    values = from_bits(np.arange(2**16))
    rows = values[np.isfinite(values)].reshape(-1, 64).astype(dtype)
    assert_comes_back(np.vstack([np.roll(rows, shift, axis=1) for shift in range(4)]), "bfloat12")


@pytest.mark.parametrize("num_large", [1, 9], ids=["one_large", "mostly_large"])
def test_every_exponent_beside_every_larger_one(any_outliers, num_large):
    """Exponent 0 is that of subnormals and zeros."""
    large, small = np.tril_indices(255)
    exponents = np.where(np.arange(16) < num_large, large[:, None], small[:, None])
    rng = np.random.default_rng(0)
    signs_and_mantissas = rng.integers(2**16, size=exponents.shape) & 0x807F
    assert_comes_back(from_bits(rng.permuted(exponents << 7 | signs_and_mantissas, axis=1)), "bfloat12")


@pytest.mark.parametrize("num_rows", [1, 31, 33, 100])
@pytest.mark.parametrize("num_experts", [1, 3])
def test_zeros_and_outliers_of_experts_whose_last_panel_is_not_full(any_outliers, num_experts, num_rows):
    matrix = random_weights(num_experts * num_rows, 24)
    matrix.flat[::7] *= 2.0**-30
    matrix.flat[::11] = 0.0
    matrix.flat[::13] = -0.0
    matrix[1::5] = 0
    assert_comes_back(matrix, "bfloat12", num_experts)


def test_a_matrix_of_zeros_has_no_outliers():
    assert_comes_back(np.zeros((40, 8), np.float32), "bfloat12")


def test_each_expert_adds_its_bias(any_outliers):
    """An outlier's difference is added after the bias, so that sum alone is rounded twice."""
    matrix = random_weights(3 * 40, 24)
    matrix[:, 5] *= 2.0**-30
    bias = np.random.default_rng(1).standard_normal((3, 40), np.float32)
    _, products = multiply(np.eye(24), matrix, 3, bias)
    expected = matrix.reshape(3, 40, 24).swapaxes(1, 2) + bias[:, None]
    np.testing.assert_array_equal(np.delete(products, 5, axis=1), np.delete(expected, 5, axis=1))
    np.testing.assert_allclose(products, expected, rtol=2 * EPS)


@pytest.mark.parametrize("huge", [2.0**10, 2.0**20, 2.0**40, 2.0**127])
def test_a_huge_weight_whose_input_is_zero_does_not_blur_its_row(huge):
    matrix = random_weights(4000, 64)
    matrix[7, 3] = huge
    x = np.random.default_rng(1).standard_normal((13, 64), np.float32)
    x[:, 3] = 0
    dtype, (products,) = multiply(x, matrix)
    assert dtype == "bfloat12"
    error = np.abs(products - x.astype(np.float64) @ matrix.T)
    assert (error <= 4 * EPS * np.abs(x) @ np.abs(matrix.T)).all()


@pytest.mark.parametrize("width", [1, 6, 63])
def test_a_width_that_is_not_whole_blocks_takes_16_bits(width):
    assert_comes_back(random_weights(40, width), "bfloat16")


@pytest.mark.parametrize("first_row", [0, 4500], ids=["everywhere", "in_a_later_chunk"])
def test_a_pruned_matrix_takes_16_bits(first_row):
    matrix = random_weights(5000, 64)
    assert_comes_back(matrix, "bfloat12")
    matrix[first_row:, ::2] = 0
    assert_comes_back(matrix, "bfloat16")


@pytest.mark.parametrize("row", [0, 4999], ids=["in_the_first_chunk", "in_a_later_chunk"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_weight_that_is_not_finite_takes_16_bits_and_reaches_only_its_output(value, row):
    matrix = random_weights(5000, 64)
    matrix[row, 9] = value
    dtype, (products,) = multiply(np.eye(64), matrix)
    assert dtype == "bfloat16"
    np.testing.assert_array_equal(products[9], matrix[:, 9])
    np.testing.assert_array_equal(np.delete(products.T, row, axis=0), np.delete(matrix, row, axis=0))


def test_one_float32_weight_in_a_later_chunk_takes_32_bits():
    matrix = random_weights(5000, 64)
    matrix[-1, -1] = 1 + EPS
    assert_comes_back(matrix, "float32")


@pytest.mark.long
@pytest.mark.parametrize(("name", "tp"), [("llama", 1), ("llama", 2), ("gpt_oss", 1), ("gpt_oss", 2), ("gpt2", 3)])
def test_whole_models_with_outliers_against_transformers(tmp_path, name, tp):
    """Between them, they have biases, experts, and ranks whose share of a width is not whole blocks."""
    model = with_outliers(tiny.EVERY_FAMILY[name](tmp_path / "model"))
    assert "bfloat12" in matrix_formats(built(model, f"parallel.tp={tp}"))
    with pipeline.load([model.override, "backend=numba", f"parallel.tp={tp}"]) as engine:
        (scored,) = engine.score([TOKENS[:40]], logits=True)
    expected = model.logits(TOKENS[:39])
    assert (np.linalg.norm(scored.logits - expected, axis=1) < 1e-4 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_a_wide_product_has_far_less_rounding_error_than_one_long_sum(dtype):
    rng = np.random.default_rng(0)
    matrix = (1 + rng.random((64, 14336))).astype(dtype).astype(np.float32)
    x = 1 + rng.random((3, 14336), np.float32)
    exact = x.astype(np.float64) @ matrix.T
    long_sums = np.cumsum(x[:, None] * matrix, axis=2)[..., -1]
    _, (products,) = multiply(x, matrix)
    assert np.std(products - exact) < np.std(long_sums - exact) / 5
