"""The short kernels between a layer's matrix products. Each reads its inputs once, and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from pipeline.kernels.launching import pdl_options, wait_for_inputs

_ACTIVATION_BLOCK = 1024
_HEADS_PER_PROGRAM = 8  # the heads that one program of `_rotate_and_store` handles


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Returns tanh(x), computed from the sigmoid."""
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    TOKEN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the norm of one group of one token's channels. See `norm`."""
    channels = tl.arange(0, BLOCK)
    in_bounds = channels < WIDTH
    gain = tl.load(weight + channels, in_bounds, 0).to(tl.float32)
    wait_for_inputs(PDL)
    offsets = tl.program_id(0).to(tl.int64) * TOKEN_STRIDE + tl.program_id(1) * WIDTH + channels
    values = tl.load(x + offsets, in_bounds, 0)
    if residual is not None:
        total = values.to(tl.float32) + tl.load(residual + offsets, in_bounds, 0).to(tl.float32)
        values = total.to(values.dtype)
        tl.store(x + offsets, values, in_bounds)
    values = values.to(tl.float32)
    if bias is not None:
        values = tl.where(in_bounds, values - tl.sum(values) / WIDTH, 0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain
    if bias is not None:
        values += tl.load(bias + channels, in_bounds, 0).to(tl.float32)
    tl.store(out + offsets, values, in_bounds)


def norm(
    x: Tensor, out: Tensor, weight: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None = None
) -> None:
    """Writes the RMS norm of x to `out`, or the layer norm if there is a bias. A residual is first added to x in place.

    x is [tokens, groups × len(weight)], and each group is normalized apart. `out` and `residual` have its strides.
    """
    width = len(weight)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    grid = (len(x), x.shape[1] // width)
    _norm[grid](
        x,
        residual,
        weight,
        bias,
        out,
        eps,
        TOKEN_STRIDE=x.stride(0),
        WIDTH=width,
        BLOCK=block,
        num_warps=warps,
        **pdl_options(),
    )


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the activation of one block of one token's channels. See `activate`."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = channels < WIDTH
    inputs = x + token * TOKEN_STRIDE + channels
    if GATED:
        gate = tl.load(inputs, in_bounds, 0).to(tl.float32)
        inputs += WIDTH
    values = tl.load(inputs, in_bounds, 0).to(tl.float32)
    if ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "relu":
        values = tl.maximum(values, 0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu":
        values *= 0.5 * (1 + tl.erf(values * 0.7071067811865476))  # 1 / sqrt(2)
    else:
        values *= 0.5 * (1 + tanh(0.7978845608028654 * (values + 0.044715 * values * values * values)))  # sqrt(2 / pi)
    if GATED:
        values *= gate
    tl.store(out + token * WIDTH + channels, values, in_bounds)


def activate(x: Tensor, activation: str, *, gated: bool) -> Tensor:
    """Returns the activation of x, or if `gated`, its first half times the activation of its second."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((len(x), width))
    grid = (len(x), triton.cdiv(width, _ACTIVATION_BLOCK))
    _activate[grid](
        x,
        out,
        ACTIVATION=activation,
        GATED=gated,
        TOKEN_STRIDE=x.stride(0),
        WIDTH=width,
        BLOCK=_ACTIVATION_BLOCK,
        **pdl_options(),
    )
    return out


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rotary_rows: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies rotary embeddings to some of one token's heads, and caches its keys and values."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]  # queries, then keys, then values
    channels = tl.arange(0, BLOCK_D)[None, :]
    in_bounds = (heads < HEADS + 2 * KV_HEADS) & (channels < HEAD_SIZE)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    head_starts = qkv + token * TOKEN_STRIDE + heads * HEAD_SIZE
    slot = tl.load(slots + token).to(tl.int64)
    values = tl.load(head_starts + channels, in_bounds, 0)
    token_keys = tl.load(head_starts - KV_HEADS * HEAD_SIZE + channels, in_bounds & is_value, 0).to(tl.float32)
    # A NaN value would spoil a prefix that other requests reuse, so it is 0 where its key is NaN, as in TorchOps.
    values = tl.where(token_keys != token_keys, tl.zeros_like(values), values)
    if PAIRS > 0:
        if INTERLEAVED:
            pairs = channels // 2
            is_first = channels % 2 == 0
            partners = channels ^ 1
        else:
            pairs = channels % PAIRS
            is_first = channels < PAIRS
            partners = (channels + PAIRS) % (2 * PAIRS)
        is_rotated = channels < 2 * PAIRS
        angles = tl.load(rotary_rows + token) * PAIRS + pairs
        partner_values = tl.load(head_starts + partners, in_bounds & is_rotated, 0).to(tl.float32)
        rotated = values.to(tl.float32) * tl.load(cos + angles, is_rotated, 1)
        rotated += tl.where(is_first, -partner_values, partner_values) * tl.load(sin + angles, is_rotated, 0)
        values = tl.where(is_value, values, rotated.to(values.dtype))
        tl.debug_barrier()  # every thread must have read its partner before any overwrites a query
        tl.store(head_starts + channels, values, in_bounds & is_query)
    if slot >= 0:
        kv_heads = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS)
        cache_offsets = (
            (slot // BLOCK_SIZE * KV_HEADS + kv_heads) * BLOCK_SIZE + slot % BLOCK_SIZE
        ) * HEAD_SIZE + channels
        tl.store(key_cache + cache_offsets, values, in_bounds & ~is_query & ~is_value)
        tl.store(value_cache + cache_offsets, values, in_bounds & is_value)


def rotate_and_store(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    tables: tuple[Tensor, Tensor] | None,
    rotary_rows: Tensor,
    *,
    interleaved: bool,
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to each token's slot in the caches.

    A token whose slot is -1 is not cached. The caches are [blocks, KV heads, block size, head size]. `tables` are the
    cosines and sines, [rows, pairs], or None to rotate nothing.
    """
    _, kv_heads, block_size, head_size = key_cache.shape
    all_heads = qkv.shape[1] // head_size
    cos, sin = tables or (None, None)
    _rotate_and_store[len(qkv), triton.cdiv(all_heads, _HEADS_PER_PROGRAM)](
        qkv,
        key_cache,
        value_cache,
        slots,
        cos,
        sin,
        rotary_rows,
        TOKEN_STRIDE=qkv.stride(0),
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=block_size,
        PAIRS=0 if cos is None else cos.shape[1],
        INTERLEAVED=interleaved,
        BLOCK_H=_HEADS_PER_PROGRAM,
        BLOCK_D=triton.next_power_of_2(head_size),
        **pdl_options(),
    )
