"""Random matrices in each format, on a device and in float64, with no engine behind them."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch

from pipeline.backends.torch.weights import upload_matrix
from pipeline.quant.packed import FP4_LEVELS, PackedMatrix
from pipeline.spec.artifacts import Packing

FORMATS = {
    "float": None,
    "int8": Packing("compressed-tensors", "int", 8, None),
    "int8_groups": Packing("gptq", "int", 8, 32, symmetric=False),
    "fp8": Packing("fp8", "float", 8, None),
    "fp8_blocks": Packing("fp8", "float", 8, 128),
    "int4": Packing("awq", "int", 4, 64, symmetric=False),
    "int4_16": Packing("gptq", "int", 4, 16),
    "int4_act_order": Packing("gptq", "int", 4, 128, symmetric=False, reordered=True),
    "mxfp4": Packing("mxfp4", "int", 8, 32),
}


def random_weight(name, rows, inputs, dtype, device):
    """Returns a `Weight` that has every level of its format, and the float64 tensor that it stands for."""
    packing, random = FORMATS[name], np.random.default_rng(rows)
    type_name = str(dtype).removeprefix("torch.")
    floats = np.dtype(getattr(ml_dtypes, type_name, type_name))
    if packing:
        matrix = _random_levels(packing, rows, inputs, floats, random)
        exact = matrix.levels.astype(np.float64) - matrix.zero_points[:, matrix.groups]
        exact *= matrix.scales[:, matrix.groups]
    else:
        matrix = random.normal(0, inputs**-0.5, (rows, inputs)).astype(floats)
        exact = matrix.astype(np.float64)
    checkpoint = SimpleNamespace(packing=packing, dtype=type_name)
    engine = SimpleNamespace(checkpoint=checkpoint, precision=packing.precision if packing else type_name)
    (weight,) = upload_matrix(engine, [matrix], device)
    return weight, torch.from_numpy(exact).to(device)


def _random_levels(packing, rows, inputs, floats, random):
    groups = np.arange(inputs, dtype=np.int32) // (packing.group_size or inputs)
    if packing.reordered:
        groups = random.permutation(groups)
    by_group, top = (rows, groups.max() + 1), 2**packing.bits
    levels = random.integers(0, top, (rows, inputs), np.uint8)
    zero_points = np.full(by_group, top // 2, np.uint8)
    if packing.format == "mxfp4":
        levels = FP4_LEVELS[levels % 16]
    elif packing.number == "float":
        levels[levels % 128 == 127] = 0  # those two are NaN
        levels, zero_points = levels.view(ml_dtypes.float8_e4m3fn), 0 * zero_points
    elif not packing.symmetric:
        zero_points = random.integers(0, top, by_group, np.uint8)
    spread = (levels.astype(np.float32) - zero_points[:, groups]).std() * inputs**0.5
    scales = (random.uniform(0.5, 1.5, by_group) / spread).astype(floats).astype(np.float32)
    return PackedMatrix(levels, scales, zero_points, groups, packing.bits)


def worst_error(found, expected):
    """Returns the largest relative error of any token."""
    return ((found.double() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
