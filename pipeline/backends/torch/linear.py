"""A projection, by whichever product suits its format, the device and the number of tokens."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from pipeline.backends.torch.formats import (
    LEVELS_PER_WORD,
    MAX_DEQUANTIZED_WEIGHTS,
    MAX_FUSED_TOKENS,
    SPLIT_K_FLOATS,
    WeightFormat,
)

if TYPE_CHECKING:  # PyTorch's CPU build has no Triton, so the kernels are imported where they are launched
    from pipeline.kernels.dequantize import KernelMatrix
    from pipeline.kernels.matmul import Routing

_MOST_FLOAT_TOKENS = 32  # with more, cuBLAS is as fast as our kernel
_MOST_UNROUNDED_TOKENS = 64  # with more, FP8 weights are faster with FP8 activations
_FP8_SM = 89
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class DeviceWeight(NamedTuple):
    """A matrix on the device, laid out as `pipeline.kernels.dequantize` describes."""

    format: WeightFormat
    words: torch.Tensor
    scales: torch.Tensor | None
    order: torch.Tensor | None  # the input that each column takes, if that is not its own

    @property
    def signature(self) -> Hashable:
        return self.format, self.words.shape

    @property
    def levels(self) -> "KernelMatrix":
        from pipeline.kernels.dequantize import KernelMatrix

        held = self.format
        return KernelMatrix(self.words, self.scales, held.kind, LEVELS_PER_WORD[held.kind], held.group_size)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Returns x with its columns in the order of this matrix's."""
        return x.contiguous() if self.order is None else x.index_select(1, self.order)

    def floats(self, start: int, stop: int, like: torch.Tensor) -> torch.Tensor:
        """Returns these rows' weights, to be multiplied with `like`."""
        if self.format.kind == "float":
            return self.words[start:stop]
        if has_kernels(like):
            from pipeline.kernels.dequantize import dequantize

            weights = like.new_empty(stop - start, self.format.columns)
            dequantize(self.levels, start, weights)
        else:
            weights = self._dequantized(slice(start, stop)).to(like.dtype)
        return weights[:, : like.shape[1]]

    def _dequantized(self, rows: slice) -> torch.Tensor:
        held = self.format
        assert self.scales is not None, "only floats have no scales"
        bits = 16 // LEVELS_PER_WORD[held.kind]
        planes = [((self.words[rows] >> shift) & (2**bits - 1)).to(torch.uint8) for shift in range(0, 16, bits)]
        levels = torch.cat(planes, dim=1)
        if held.kind == "fp8":
            values = levels.view(torch.float8_e4m3fn).float()
        elif held.kind == "fp4":
            values = _fp4_values(levels.device)[levels.int()]
        else:
            values = levels.float().sub_(2 ** (bits - 1))
        if not held.group_size:
            return values.mul_(self.scales[rows, None])
        whole_groups = torch.nn.functional.pad(values, (0, -held.columns % held.group_size))
        scales, zero_points = self.scales[:, rows].transpose(0, 1).split(1, dim=2)
        return whole_groups.unflatten(1, (-1, held.group_size)).sub_(zero_points).mul_(scales).flatten(1)


@cache
def _fp4_values(device: torch.device) -> torch.Tensor:
    return torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=device)


def has_kernels(x: torch.Tensor) -> bool:
    """Returns whether our kernels take these activations. Plain operators take the rest."""
    return bool(x.is_cuda and x.dtype != torch.float32)


def token_bucket(tokens: int) -> int:
    """Returns the next power of two. Kernels are chosen by it, so that there are few to compile."""
    return 1 << (tokens - 1).bit_length()


@dataclass(frozen=True)
class Linear:
    weights: list[DeviceWeight]  # one below the other
    bias: torch.Tensor | None
    inputs: int
    dtype: torch.dtype

    @property
    def signature(self) -> Hashable:
        """Projections with the same one launch the same kernels."""
        return tuple(weight.signature for weight in self.weights), self.bias is None, self.inputs

    def new_input(self, tokens: int) -> torch.Tensor:
        return self.weights[0].words.new_zeros(tokens, self.inputs, dtype=self.dtype)

    def compile(self, bucket: int) -> None:
        """Launches the kernels for so many tokens, unless that takes cuBLAS."""
        if bucket <= min(map(_most_fused_tokens, self.weights)):
            self(self.new_input(1), bucket)

    def __call__(self, x: torch.Tensor, bucket: int | None = None) -> torch.Tensor:
        """Returns x [tokens, in] times the weights, plus the bias. A `bucket` picks the kernels for more tokens."""
        out = x.new_empty(len(x), sum(len(weight.words) for weight in self.weights))
        if not len(x):
            return out
        start = 0
        for weight in self.weights:
            columns = slice(start, start + len(weight.words))
            bias = None if self.bias is None else self.bias[columns]
            _multiply(weight.gather(x), weight, bias, out[:, columns], bucket or token_bucket(len(x)))
            start = columns.stop
        return out


def _most_fused_tokens(weight: DeviceWeight) -> int:
    """Returns the most tokens for which our kernel is the fastest product."""
    if weight.format.kind == "float":
        return _MOST_FLOAT_TOKENS
    return _MOST_UNROUNDED_TOKENS if _multiplies_in_fp8(weight) else MAX_FUSED_TOKENS


def _multiply(x: torch.Tensor, weight: DeviceWeight, bias: torch.Tensor | None, out: torch.Tensor, bucket: int) -> None:
    if has_kernels(x) and bucket <= _most_fused_tokens(weight):
        fused_matmul(x, weight, bias, out, bucket)
    elif has_kernels(x) and _multiplies_in_fp8(weight) and out.is_contiguous():
        _fp8_product(x, weight, bias, out)
    else:
        plain_matmul(x, weight, bias, out)


def plain_matmul(
    x: torch.Tensor, weight: DeviceWeight, bias: torch.Tensor | None, out: torch.Tensor, first_row: int = 0
) -> None:
    """Fills `out` by PyTorch's own product, with the rows of the weights and the bias from `first_row` on."""
    rows = out.shape[1]
    step = rows if weight.format.kind == "float" else MAX_DEQUANTIZED_WEIGHTS // weight.format.columns // 128 * 128
    for offset in range(0, rows, step):
        part = out[:, offset : offset + step]
        start, stop = first_row + offset, first_row + offset + part.shape[1]
        if bias is None:
            torch.mm(x, weight.floats(start, stop, x).T, out=part)
        else:
            torch.addmm(bias[start:stop], x, weight.floats(start, stop, x).T, out=part)


def fused_matmul(
    x: torch.Tensor,
    weight: DeviceWeight,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    bucket: int,
    routing: "Routing | None" = None,
) -> None:
    """Fills `out` by our kernel, with the tiles that suit `bucket` tokens, or so many for each expert."""
    from pipeline.kernels.matmul import SplitKScratch, choose_tiles, matmul

    levels = weight.levels
    tiles = choose_tiles(levels.planes, levels.group_size, bucket)
    matmul(x, levels, bias, out, tiles, SplitKScratch(*_scratch(x.device)), routing)


@cache
def _scratch(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty(SPLIT_K_FLOATS, device=device), torch.zeros(4096, dtype=torch.int32, device=device)


def _multiplies_in_fp8(weight: DeviceWeight) -> bool:
    from pipeline.kernels.launching import current_sm

    by_row = weight.format.kind == "fp8" and not weight.format.group_size
    return by_row and current_sm() >= _FP8_SM and len(weight.words) % 16 == 0


def _fp8_product(x: torch.Tensor, weight: DeviceWeight, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    from pipeline.kernels.dequantize import round_to_fp8

    assert weight.scales is not None, "only floats have no scales"
    rounded = x.new_empty(len(x), weight.format.columns, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    round_to_fp8(x, rounded, scales)
    levels = weight.words.view(torch.float8_e4m3fn)
    # With a scale for each row, bfloat16 is the only output that PyTorch gets right on every GPU.
    product = out.view(torch.bfloat16)
    bias = None if bias is None else bias.bfloat16()
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": True, "out": product}
    torch._scaled_mm(rounded, levels.T, scales, weight.scales[None], bias, **options)
    if out.dtype != product.dtype:
        out.copy_(product)
