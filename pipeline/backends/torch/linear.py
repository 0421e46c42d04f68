"""A linear layer, computed by whichever matmul suits its format, the device and the number of tokens."""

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
    WeightKind,
)

if TYPE_CHECKING:  # PyTorch's CPU build has no Triton, so the kernels are imported where they are launched
    from pipeline.kernels.dequantize import KernelMatrix
    from pipeline.kernels.matmul import Routing

_MAX_FUSED_FLOAT_TOKENS = 32  # with more tokens, cuBLAS is as fast as our kernel
_MAX_FUSED_FP8_TOKENS = 64  # with more tokens, FP8 weights are faster with FP8 activations
_FP8_MIN_SM = 89
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class DeviceWeight(NamedTuple):
    """A matrix on the device, laid out as `pipeline.kernels.dequantize` describes."""

    format: WeightFormat
    words: torch.Tensor
    scales: torch.Tensor | None
    order: torch.Tensor | None  # the input that each column takes, if that is not its own

    @property
    def signature(self) -> Hashable:
        """Returns a key that is equal for matrices that launch the same kernels."""
        return self.format, self.words.shape

    def as_kernel_matrix(self) -> "KernelMatrix":
        """Returns the matrix in the form that the Triton kernels take."""
        from pipeline.kernels.dequantize import KernelMatrix

        kind = self.format.kind
        return KernelMatrix(self.words, self.scales, kind, LEVELS_PER_WORD[kind], self.format.group_size)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Returns x, contiguous, with its columns in the order in which this matrix stores its own."""
        return x.contiguous() if self.order is None else x.index_select(1, self.order)

    def dequantize_rows(self, start: int, stop: int, like: torch.Tensor) -> torch.Tensor:
        """Returns the rows from `start` to `stop` as floats, with the dtype and the columns of `like`."""
        if self.format.kind == "float":
            return self.words[start:stop]
        if has_kernels(like):
            from pipeline.kernels.dequantize import dequantize

            weights = like.new_empty(stop - start, self.format.columns)
            dequantize(self.as_kernel_matrix(), start, weights)
        else:
            weights = self._plain_dequantize(slice(start, stop)).to(like.dtype)
        return weights[:, : like.shape[1]]

    def _plain_dequantize(self, rows: slice) -> torch.Tensor:
        """Returns the rows in float32, with their padding, using no Triton kernel."""
        assert self.scales is not None, "only floats have no scales"
        values = _decode_words(self.words[rows], self.format.kind)
        group_size = self.format.group_size
        if not group_size:
            return values.mul_(self.scales[rows, None])

        padded = torch.nn.functional.pad(values, (0, -self.format.columns % group_size))
        grouped = padded.unflatten(1, (-1, group_size))
        scales, zero_points = self.scales[:, rows].transpose(0, 1).split(1, dim=2)
        return grouped.sub_(zero_points).mul_(scales).flatten(1)


def _decode_words(words: torch.Tensor, kind: WeightKind) -> torch.Tensor:
    """Returns the float32 value of each level in the 16-bit words, before scaling. Integers are centred on 0."""
    bits = 16 // LEVELS_PER_WORD[kind]
    mask = 2**bits - 1
    planes = [((words >> shift) & mask).to(torch.uint8) for shift in range(0, 16, bits)]
    levels = torch.cat(planes, dim=1)
    if kind == "fp8":
        return levels.view(torch.float8_e4m3fn).float()
    if kind == "fp4":
        return _fp4_values(levels.device)[levels.int()]
    return levels.float().sub_(2 ** (bits - 1))


@cache
def _fp4_values(device: torch.device) -> torch.Tensor:
    """Returns the value of each of the 16 FP4 codes."""
    return torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=device)


def has_kernels(x: torch.Tensor) -> bool:
    """Returns whether our kernels take these activations. Plain operators take the rest."""
    return bool(x.is_cuda and x.dtype != torch.float32)


def token_bucket(tokens: int) -> int:
    """Returns `tokens` rounded up to a power of two. Kernels are chosen by it, so that few are compiled."""
    return 1 << (tokens - 1).bit_length()


@dataclass(frozen=True)
class Linear:
    """A projection whose rows may be in several formats."""

    weights: list[DeviceWeight]  # the projection's matrices, stacked by rows
    bias: torch.Tensor | None
    in_features: int
    dtype: torch.dtype

    @property
    def signature(self) -> Hashable:
        """Returns a key that is equal for layers that launch the same kernels."""
        return tuple(weight.signature for weight in self.weights), self.bias is None, self.in_features

    def new_input(self, num_tokens: int) -> torch.Tensor:
        """Returns an input of zeros."""
        return self.weights[0].words.new_zeros(num_tokens, self.in_features, dtype=self.dtype)

    def compile(self, bucket: int) -> None:
        """Compiles the kernels for `bucket` tokens by launching them. Does nothing where that many would use cuBLAS."""
        if bucket <= min(map(_max_fused_tokens, self.weights)):
            self(self.new_input(1), bucket)

    def __call__(self, x: torch.Tensor, bucket: int | None = None) -> torch.Tensor:
        """Returns x [tokens, in] times the weights, plus the bias.

        Kernels are chosen for `bucket` tokens if that is given, or else for those of x.
        """
        out = x.new_empty(len(x), sum(len(weight.words) for weight in self.weights))
        if not len(x):
            return out
        bucket = bucket or token_bucket(len(x))
        start = 0
        for weight in self.weights:
            columns = slice(start, start + len(weight.words))
            bias = None if self.bias is None else self.bias[columns]
            _dispatch_matmul(weight.gather(x), weight, bias, out[:, columns], bucket)
            start = columns.stop
        return out


def _max_fused_tokens(weight: DeviceWeight) -> int:
    """Returns the most tokens for which `fused_matmul` is the fastest matmul."""
    if weight.format.kind == "float":
        return _MAX_FUSED_FLOAT_TOKENS
    if _supports_fp8_matmul(weight):
        return _MAX_FUSED_FP8_TOKENS
    return MAX_FUSED_TOKENS


def _dispatch_matmul(
    x: torch.Tensor, weight: DeviceWeight, bias: torch.Tensor | None, out: torch.Tensor, bucket: int
) -> None:
    """Writes x times the weights, plus the bias, to `out`, using the fastest matmul for `bucket` tokens."""
    if has_kernels(x) and bucket <= _max_fused_tokens(weight):
        fused_matmul(x, weight, bias, out, bucket)
    elif has_kernels(x) and _supports_fp8_matmul(weight) and out.is_contiguous():
        _fp8_matmul(x, weight, bias, out)
    else:
        plain_matmul(x, weight, bias, out)


def plain_matmul(
    x: torch.Tensor, weight: DeviceWeight, bias: torch.Tensor | None, out: torch.Tensor, first_row: int = 0
) -> None:
    """Writes x times the weights, plus the bias, to `out`, using PyTorch's own matmul.

    It takes one row of the weights and the bias for each column of `out`, starting at `first_row`.
    """
    num_rows = out.shape[1]
    chunk_rows = num_rows
    if weight.format.kind != "float":
        chunk_rows = MAX_DEQUANTIZED_WEIGHTS // weight.format.columns // 128 * 128
    for offset in range(0, num_rows, chunk_rows):
        out_chunk = out[:, offset : offset + chunk_rows]
        start = first_row + offset
        stop = start + out_chunk.shape[1]
        # The dequantized rows get no name, so that they are freed before the next chunk's are made.
        if bias is None:
            torch.mm(x, weight.dequantize_rows(start, stop, x).T, out=out_chunk)
        else:
            torch.addmm(bias[start:stop], x, weight.dequantize_rows(start, stop, x).T, out=out_chunk)


def fused_matmul(
    x: torch.Tensor,
    weight: DeviceWeight,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    bucket: int,
    routing: "Routing | None" = None,
) -> None:
    """Writes x times the weights, plus the bias, to `out`, using our Triton kernel.

    Its tiles suit `bucket` tokens. With `routing`, the weights are stacked experts, and `bucket` counts one expert's
    tokens.
    """
    from pipeline.kernels.matmul import SplitKScratch, choose_tiles, matmul

    matrix = weight.as_kernel_matrix()
    tiles = choose_tiles(matrix.planes, matrix.group_size, bucket)
    matmul(x, matrix, bias, out, tiles, SplitKScratch(*_split_k_scratch(x.device)), routing)


@cache
def _split_k_scratch(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the partial sums and the counters that all split-K matmuls on the device share."""
    return torch.empty(SPLIT_K_FLOATS, device=device), torch.zeros(4096, dtype=torch.int32, device=device)


def _supports_fp8_matmul(weight: DeviceWeight) -> bool:
    """Returns whether this GPU can multiply the matrix by FP8 activations."""
    from pipeline.kernels.launching import current_sm

    is_fp8_by_row = weight.format.kind == "fp8" and not weight.format.group_size
    return is_fp8_by_row and current_sm() >= _FP8_MIN_SM and len(weight.words) % 16 == 0


def _fp8_matmul(x: torch.Tensor, weight: DeviceWeight, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """Fills `out` using cuBLAS's FP8 matmul, after rounding x to FP8 with a scale for each token."""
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
