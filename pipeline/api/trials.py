"""Runs a tiny random model on each backend and layout, and compares each with the CPU engine at tp1."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Literal

import numpy as np
from tokenizers import Tokenizer, models

from pipeline import api, redaction
from pipeline.backends import Backend, all_backends, default_backend
from pipeline.backends import backend as backend_named
from pipeline.errors import Failed, Refused
from pipeline.models.tensors import safetensors_writer
from pipeline.spec.base import Array, Frozen
from pipeline.store.files import to_json
from pipeline.system.gpus import survey_gpus

LAYOUTS = {"tp1": (1, 1), "tp2": (2, 1), "pp2": (1, 2), "tp2pp2": (2, 2)}
# TensorRT-LLM's kernels need heads of 32 or more, and a rank's widths in multiples of 64.
_VOCABULARY, _HIDDEN, _MLP, _HEADS, _KV_HEADS, _LAYERS = 256, 256, 512, 4, 2, 2
_PROMPTS, _NEW_TOKENS = (range(3, 8), range(250, 20, -6)), 12
_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 1e-4, 0.02  # a CPU backend computes in float32, and a GPU's in float16


class Trial(Frozen, frozen=True):
    backend: str
    layout: str
    status: Literal["passed", "wrong", "failed", "skipped"]
    detail: str


def run_trials(lacking: Mapping[str, Sequence[str]]) -> Iterator[Trial]:
    """Works in the current folder. `lacking` says why a backend cannot run at all."""
    _write_model(Path("model"))
    cpu = default_backend(on_gpu=False)
    with ExitStack() as running:
        try:
            reference = running.enter_context(_load(cpu, "tp1"))
            yield Trial(cpu.name, "tp1", *_compare(reference, reference))
        except (Failed, Refused) as error:
            yield Trial(
                cpu.name, "tp1", "failed", f"Nothing can be compared without it. {redact_for_report(str(error))}"
            )
            return
        for backend in all_backends():
            if lacking[backend.name]:
                yield Trial(backend.name, "all", "skipped", redact_for_report(" ".join(lacking[backend.name])))
            else:
                yield from (_trial(backend, name, reference) for name in LAYOUTS if (backend, name) != (cpu, "tp1"))


def _load(backend: Backend, layout: str) -> AbstractContextManager[api.Engine]:
    (tp, pp), limits = LAYOUTS[layout], [f"limits.max_batch_size={len(_PROMPTS)}", "limits.max_seq_len=128"]
    chosen = [f"backend={backend.name}", f"parallel.tp={tp}", f"parallel.pp={pp}"]
    if not survey_gpus().gpus:
        chosen.append("hardware=cpu")
    return api.load(["model=./model", "dtype=float16", *chosen, *limits])


def _trial(backend: Backend, layout: str, reference: api.Engine) -> Trial:
    engine = None
    try:
        with _load(backend, layout) as engine:
            return Trial(backend.name, layout, *_compare(engine, reference))
    except (Failed, Refused) as error:
        if isinstance(error, Failed) or engine:
            return Trial(backend.name, layout, "failed", redact_for_report(str(error)))
        why = error.details[0]._replace(fixes=()).sentence()  # this command takes no overrides
        return Trial(backend.name, layout, "skipped", redact_for_report(why))


def _compare(engine: api.Engine, reference: api.Engine) -> tuple[Literal["passed", "wrong"], str]:
    """Logits test a prompt's step. Tokens test batched decoding, and may differ only where two logits nearly tie."""
    rows = engine.generate(list(map(list, _PROMPTS)), max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    texts = [(*row.prompt_token_ids, *row.token_ids) for row in rows]
    got, expected = ([np.asarray(s.logits) for s in each.score(texts, logits=True)] for each in (engine, reference))
    in_float16 = backend_named(engine.plan.engine.backend).on_gpu  # on either device
    tolerance = _FLOAT16_TOLERANCE if in_float16 else _FLOAT32_TOLERANCE
    error = np.linalg.norm(np.concatenate(got) - np.concatenate(expected)) / np.linalg.norm(np.concatenate(expected))
    right = sum(
        bool(logits.max() - logits[token] <= 4 * tolerance * logits.std())
        for row, scored in zip(rows, expected, strict=True)
        for token, logits in zip(row.token_ids, scored[len(row.prompt_token_ids) - 1 :], strict=True)
    )
    due = len(_PROMPTS) * _NEW_TOKENS
    logits = "the reference" if engine is reference else f"logits differ by {error:.1e} (limit {tolerance:.0e})"
    return "passed" if error <= tolerance and right == due else "wrong", f"{logits} · {right} of {due} tokens agree"


def _write_model(folder: Path) -> None:
    """A Llama as one is published, since some backends read nothing else."""
    random, kv_width = np.random.default_rng(0), _HIDDEN // _HEADS * _KV_HEADS
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (_HIDDEN,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_HIDDEN, _HIDDEN)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv_width, _HIDDEN)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_MLP, _HIDDEN)),
        "mlp.down_proj": (_HIDDEN, _MLP),
    }
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(_LAYERS) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (_VOCABULARY, _HIDDEN))
    shapes["model.norm.weight"] = (_HIDDEN,)
    folder.mkdir()
    with safetensors_writer(folder / "model.safetensors", len(shapes)) as write:
        for name, shape in shapes.items():
            # At this scale every layer moves the logits, so a fault in any of them shows.
            weight: Array = random.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
            write(name, weight.astype(np.float16))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "float16",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _MLP,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "num_hidden_layers": _LAYERS,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_bytes(to_json(config))
    (folder / "tokenizer_config.json").write_bytes(to_json({"tokenizer_class": "PreTrainedTokenizerFast"}))
    Tokenizer(models.WordLevel({str(n): n for n in range(_VOCABULARY)}, "0")).save(str(folder / "tokenizer.json"))


def redact_for_report(text: str) -> str:
    return redaction.redact_message(text).replace(f"{Path.home()}/", "~/")
