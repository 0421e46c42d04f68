"""The shards of any shape and layout reassemble to exactly the original weights."""

import itertools
import math
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from pipeline.models.checkpoint import VERSIONS, write_checkpoint
from pipeline.models.parts import HEAD, Part, part_shapes
from pipeline.spec.artifacts import CheckpointSpec
from pipeline.spec.model import Layout, ModelSpec
from tests.properties import seeded


@st.composite
def checkpoints(draw):
    def up_to(most):
        return draw(st.integers(1, most))

    kv_heads = up_to(4)
    model = ModelSpec(
        family="llama",
        vocab_size=up_to(11),
        hidden_size=up_to(5),
        intermediate_size=up_to(13),
        num_layers=up_to(5),
        num_heads=kv_heads * up_to(4),
        num_kv_heads=kv_heads,
        head_size=up_to(3),
        max_positions=4,
        norm_eps=1e-5,
        norm=draw(st.sampled_from(["rms", "layer"])),
        mlp=draw(st.sampled_from(["plain", "gated", "fused"])),
        positions=draw(st.sampled_from(["learned", "alibi"])),
        **{flag: draw(st.booleans()) for flag in ("qkv_bias", "dense_bias", "mlp_bias", "qk_norm")},
    )
    layout = Layout(up_to(min(model.num_heads, model.intermediate_size)), up_to(model.num_layers))
    return CheckpointSpec("any", None, model, layout, "float32", VERSIONS)


@seeded(100)
@given(checkpoints())
def test_shards_of_any_shape_reassemble_exactly(spec):
    """Every weight is a different number, so the files alone show where each rank's share came from."""
    model, tp, numbers = spec.model, spec.parallel.tp, itertools.count(1)
    whole = {
        part: np.fromiter(numbers, np.float32, math.prod(shape)).reshape(shape)
        for part, shape in part_shapes(model).items()
    }
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), spec, whole.__getitem__, lambda done, total: None)
        files = [load_file(f"{folder}/rank{rank}.safetensors") for rank in range(spec.parallel.world_size)]

    stages, rebuilt = [files[first : first + tp] for first in range(0, len(files), tp)], {}

    def join(layer, module, kind, pieces, axis=None):
        if axis is None:  # whole on every rank
            assert all(np.array_equal(piece, pieces[0]) for piece in pieces)
        rebuilt[Part(layer, module, kind)] = pieces[0] if axis is None else np.concatenate(pieces, axis)

    def held(ranks, name):
        return [(k, [rank[f"{name}.{k}"] for rank in ranks]) for k in ("weight", "bias") if f"{name}.{k}" in ranks[0]]

    outer = {"vocab_embedding": (0, "embedding"), "position_embedding": (0, "positions"), "ln_f": (-1, "final_norm")}
    for name, (stage, module) in outer.items():
        for kind, pieces in held(stages[stage], f"transformer.{name}"):
            join(None, module, kind, pieces)
    head, padding = np.split(np.concatenate([rank["lm_head.weight"] for rank in stages[-1]]), [model.vocab_size])
    rebuilt[HEAD] = head
    assert not padding.any()

    prefixes = (f"transformer.layers.{n}" for n in range(model.num_layers))
    layers = [(s, p) for s, p in itertools.product(stages, prefixes) if f"{p}.mlp.fc.weight" in s[0]]
    for layer, (ranks, prefix) in enumerate(layers):
        for name, (module, axis) in _IN_A_LAYER.items():
            for kind, pieces in held(ranks, f"{prefix}.{name}"):
                if module == "fc" and model.mlp == "fused":
                    gates, pieces = zip(*(np.split(piece, 2) for piece in pieces), strict=True)
                    join(layer, "gate", kind, gates, 0)
                join(layer, module, kind, pieces, None if (axis, kind) == (1, "bias") else axis)
        widths = [rank[f"{prefix}.attention.dense.weight"].shape[1] for rank in ranks]
        for kind, pieces in held(ranks, f"{prefix}.attention.qkv"):
            join(layer, "q", kind, [piece[:width] for piece, width in zip(pieces, widths, strict=True)], 0)
            for half, module in enumerate("kv"):
                own = [np.split(piece[width:], 2)[half] for piece, width in zip(pieces, widths, strict=True)]
                rebuilt[Part(layer, module, kind)] = _one_for_each_group(own, widths, model)

    assert rebuilt.keys() == whole.keys()
    assert all(np.array_equal(rebuilt[part], weights) for part, weights in whole.items())


_IN_A_LAYER = {
    "input_layernorm": ("attention_norm", None),
    "attention.q_layernorm": ("q_norm", None),
    "attention.k_layernorm": ("k_norm", None),
    "attention.dense": ("dense", 1),
    "post_layernorm": ("mlp_norm", None),
    "mlp.fc": ("fc", 0),
    "mlp.gate": ("gate", 0),
    "mlp.proj": ("proj", 1),
}


def _one_for_each_group(pieces, query_widths, model):
    """Gives each query head the KV head that its rank would use. All the heads of a group must get the same."""
    used = []
    for piece, width in zip(pieces, query_widths, strict=True):
        heads = np.split(piece, len(piece) // model.head_size)
        used += [head for head in heads for _ in range(width // len(piece))]
    group = model.num_heads // model.num_kv_heads
    assert len(used) == model.num_heads
    assert all(np.array_equal(head, used[number - number % group]) for number, head in enumerate(used))
    return np.concatenate(used[::group])
