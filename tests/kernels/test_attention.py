"""The attention and rotary kernels, against PyTorch's own attention over unpaged keys."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.torch.batch import BatchBuilder, BatchShape
from pipeline.backends.torch.sizes import BLOCK_SIZE
from pipeline.kernels import attention, fusions
from pipeline.runtime.step import PagedStep

# New tokens and length of each sequence: decoding, guesses, a whole prompt, and a later chunk of one.
SEQUENCES = [(1, 1), (1, 150), (3, 67), (40, 40), (21, 100)]
CASES = {
    "plain": {"heads": 2, "kv_heads": 2, "size": 16},
    "grouped": {"heads": 6, "kv_heads": 2, "size": 24},
    "window": {"heads": 2, "kv_heads": 1, "size": 16, "window": 20, "sinks": True},
    "capped": {"heads": 2, "kv_heads": 1, "size": 8, "cap": 2.0, "alibi": True},
    "llama": {"heads": 32, "kv_heads": 8, "size": 128, "sequences": [(1, 3000), (300, 1100), (1, 17)]},
    "many": {"heads": 32, "kv_heads": 32, "size": 128, "sequences": [(1, length) for length in range(1, 400, 9)]},
    "wide": {"heads": 4, "kv_heads": 2, "size": 256, "window": 50, "cap": 50.0},
    "multiquery": {"heads": 71, "kv_heads": 1, "size": 64},
}


def scattered_step(sequences):
    """Returns a step whose sequences have their blocks in no order."""
    new, lengths = np.array(sequences, np.int32).T
    width = -(-lengths.max() // BLOCK_SIZE)
    tables = np.random.default_rng(0).permutation(len(new) * width).reshape(len(new), width).astype(np.int32)
    none = np.zeros(0, np.int32)
    starts = np.concatenate([[0], new.cumsum()])
    return PagedStep(np.zeros(new.sum(), np.int32), starts, lengths, tables, np.zeros(len(new), bool), none, None, none)


def expected_attention(q, k, v, scores):
    """Returns the attention of one sequence's last tokens, in float64. All are [tokens, heads, size]."""
    q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
    k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
    places = torch.arange(k.shape[1], device=q.device)
    behind = places[-q.shape[1] :, None] - places
    plain = q @ k.mT * scores.scale
    bias = scores.cap * torch.tanh(plain / scores.cap) - plain if scores.cap else torch.zeros_like(plain)
    if scores.slopes is not None:
        bias -= scores.slopes[:, None, None] * behind
    bias[:, (behind < 0) | (behind >= (scores.window or 10**9))] = -torch.inf
    if scores.sinks is not None:  # a key and a value of zeros, whose score is all bias
        k, v = (torch.cat([each, torch.zeros_like(each[:, :1])], 1) for each in (k, v))
        bias = torch.cat([bias, scores.sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], 2)
    return scaled_dot_product_attention(q, k, v, bias, scale=scores.scale).transpose(0, 1).flatten(1)


def run_attention(device, dtype, heads, kv_heads, size, sequences=SEQUENCES, window=None, cap=None, **extras):
    """Returns the kernels' output and the expected one. The step is padded, and unused positions hold NaN."""
    step = scattered_step(sequences)
    tokens = len(step.token_ids)
    group = heads // kv_heads
    tile_tokens = attention.prefill_tiling(group, size * dtype.itemsize).rows // group
    batcher = BatchBuilder(device, tokens + 3, step.block_tables.size, tile_tokens, None)
    host = batcher.prepare(step)
    batch = batcher.upload(host, BatchShape(*(count + 3 for count in host.shape)))
    slopes = torch.rand(heads, device=device) if extras.get("alibi") else None
    sinks = torch.randn(heads, device=device).to(dtype) if extras.get("sinks") else None
    scores = attention.ScoreModifiers(size**-0.5, window, cap, slopes, sinks)

    cache_shape = (2, step.block_tables.size, kv_heads, BLOCK_SIZE, size)
    caches = torch.full(cache_shape, torch.nan, dtype=dtype, device=device)
    inputs, expected = [], []
    for table, (new, length) in zip(step.block_tables, sequences, strict=True):
        whole = torch.randn(length, heads + 2 * kv_heads, size, device=device).to(dtype)
        q, k, v = whole.split([heads, kv_heads, kv_heads], 1)
        earlier = np.arange(length - new)
        for cache, values in zip(caches, (k, v), strict=True):
            cache[table[earlier // BLOCK_SIZE], :, earlier % BLOCK_SIZE] = values[: length - new]
        inputs.append(whole[-new:].flatten(1))
        expected.append(expected_attention(q[-new:], k, v, scores))
    qkv = torch.cat([*inputs, torch.full_like(inputs[0][:1], torch.nan).expand(3, -1)])

    out = torch.full((tokens + 3, heads * size), torch.nan, dtype=dtype, device=device)
    fusions.rotate_and_store(qkv, *caches, batch.slots, None, batch.rotary_rows, interleaved=False)
    attention.attend(qkv, *caches, batch.block_tables, batch.decode_tiles, scores, out, decode=True)
    attention.attend(qkv, *caches, batch.block_tables, batch.prefill_tiles, scores, out, decode=False)
    return out[:tokens].double(), torch.cat(expected)


def check_attention(device, dtype, case):
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(*run_attention(device, dtype, **CASES[case]), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", ["plain", "grouped", "window", "capped"])
@pytest.mark.parametrize("is_float32", [False, pytest.param(True, marks=pytest.mark.long)])
def test_attention_through_block_tables_is_pytorchs(device, half, monkeypatch, case, is_float32):
    if device.type == "cpu":  # the interpreter takes its time over each program
        monkeypatch.setattr(attention, "_MAX_SPLITS", 2)
    check_attention(device, torch.float32 if is_float32 else half, case)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of PyTorch")
@pytest.mark.parametrize("case", ["llama", "many", "wide", "multiquery"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_attention_at_real_width(case, dtype):
    check_attention(torch.device("cuda", 0), dtype, case)


@pytest.mark.parametrize(
    ("case", "dtype"), [("llama", torch.bfloat16), ("wide", torch.bfloat16), ("window", torch.float32)], ids=str
)
def test_attention_compiles(compiled, case, dtype):
    run_attention(torch.device("cpu"), dtype, **CASES[case] | {"sequences": SEQUENCES})
    assert sorted(kernel.name for kernel in compiled) == ["_attend", "_attend", "_merge_splits", "_rotate_and_store"]
