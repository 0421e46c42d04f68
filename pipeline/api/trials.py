"""Runs a tiny random model on each backend and layout, and compares each with the default CPU backend at tp1."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Literal

import numpy as np
from tokenizers import Tokenizer, models

from pipeline import api, redaction
from pipeline.api.engine import Engine
from pipeline.backends import Backend, all_backends, default_backend
from pipeline.errors import Failed, Refused, cite
from pipeline.models.tensors import safetensors_writer
from pipeline.spec.base import Array, Frozen
from pipeline.spec.record import Completion
from pipeline.store.files import to_json
from pipeline.system.gpus import survey_gpus

LAYOUTS = {"tp1": (1, 1), "tp2": (2, 1), "pp2": (1, 2), "tp2pp2": (2, 2)}  # each layout's (tp, pp)

# TensorRT-LLM's kernels need heads of 32 or more, and a rank's widths in multiples of 64.
_VOCAB_SIZE = 256
_HIDDEN_SIZE = 256
_INTERMEDIATE_SIZE = 512
_NUM_HEADS = 4
_NUM_KV_HEADS = 2
_NUM_LAYERS = 2

_PROMPTS = (range(3, 8), range(250, 20, -6))  # each prompt's token ids
_NUM_NEW_TOKENS = 12
_FLOAT32_TOLERANCE = 1e-4  # the largest relative error in a CPU backend's logits
_FLOAT16_TOLERANCE = 0.02  # the largest relative error in a GPU backend's logits, even when it runs on the CPU


class BackendTrial(Frozen, frozen=True):
    """How one backend did at one layout."""

    backend: str
    layout: str
    status: Literal["passed", "wrong", "failed", "skipped"]
    detail: str


def run_trials(
    missing: Mapping[str, Sequence[str]], usable_gpus: Mapping[str, Sequence[int]]
) -> Iterator[BackendTrial]:
    """Yields a trial for each backend and layout, writing the model and its engines in the current folder.

    By the backend's name, `missing` says why it cannot run at all, and `usable_gpus` which GPUs it can run on. A
    backend that cannot run gets one skipped trial. If the CPU reference fails, no further trial follows.
    """
    _write_model(Path("model"))
    cpu_backend = default_backend(on_gpu=False)
    with ExitStack() as stack:
        try:
            reference = stack.enter_context(_load(cpu_backend, "tp1"))
            yield _compare(cpu_backend, "tp1", reference, reference)
        except (Failed, Refused) as error:
            detail = f"Nothing can be compared without it. {redact_for_report(str(error))}"
            yield BackendTrial(cpu_backend.name, "tp1", "failed", detail)
            return

        for backend in all_backends():
            if missing[backend.name]:
                yield BackendTrial(backend.name, "all", "skipped", redact_for_report(" ".join(missing[backend.name])))
                continue
            for layout in LAYOUTS:
                if (backend, layout) != (cpu_backend, "tp1"):
                    yield _run_trial(backend, layout, usable_gpus[backend.name], reference)


def redact_for_report(text: str) -> str:
    """Returns the text without secrets or the home folder's name, for a report that the user may share."""
    return redaction.redact_message(text).replace(f"{Path.home()}/", "~/")


def _load(backend: Backend, layout: str, usable_gpus: Sequence[int] = ()) -> AbstractContextManager[Engine]:
    """Returns a context that builds the tiny model and keeps its engine up."""
    tp, pp = LAYOUTS[layout]
    overrides = [
        "model=./model",
        "dtype=float16",
        f"backend={backend.name}",
        f"parallel.tp={tp}",
        f"parallel.pp={pp}",
        f"limits.max_batch_size={len(_PROMPTS)}",
        "limits.max_seq_len=128",
    ]
    num_gpus = len(survey_gpus().gpus)
    if not num_gpus:
        overrides.append("hardware=cpu")
    elif 0 < len(usable_gpus) < num_gpus:
        overrides.append(cite("launch.devices", list(usable_gpus)))
    return api.load(overrides)


def _run_trial(backend: Backend, layout: str, usable_gpus: Sequence[int], reference: Engine) -> BackendTrial:
    """Returns the trial of one backend and layout. A refusal to load gives "skipped", and any other error "failed"."""
    engine = None
    try:
        with _load(backend, layout, usable_gpus) as engine:
            return _compare(backend, layout, engine, reference)
    except (Failed, Refused) as error:
        if isinstance(error, Failed) or engine:  # `engine` is set once loading has succeeded
            return BackendTrial(backend.name, layout, "failed", redact_for_report(str(error)))
        cause = error.details[0]._replace(fixes=()).sentence()  # this command takes no overrides
        return BackendTrial(backend.name, layout, "skipped", redact_for_report(cause))


def _compare(backend: Backend, layout: str, engine: Engine, reference: Engine) -> BackendTrial:
    """Returns a trial that is "passed" if the engine agrees with the reference, and "wrong" otherwise.

    The engine's scores test prefill, and its generated tokens test batched decode.
    """
    prompts = [list(prompt) for prompt in _PROMPTS]
    rows = engine.generate(prompts, max_new_tokens=_NUM_NEW_TOKENS, ignore_eos=True)
    expected_logits = _score_logits(reference, rows)
    if backend.runner.max_top_logprobs:
        compared = "log probabilities"
        found = np.concatenate(_score_logprobs(engine, rows))
        expected = np.concatenate(_score_logprobs(reference, rows))
        scale = np.linalg.norm(expected - expected.mean())  # their mean says only how large the vocabulary is
    else:
        compared = "logits"
        found = np.concatenate(_score_logits(engine, rows))
        expected = np.concatenate(expected_logits)
        scale = np.linalg.norm(expected)

    tolerance = _FLOAT16_TOLERANCE if "gpu" in backend.device_types else _FLOAT32_TOLERANCE
    relative_error = np.linalg.norm(found - expected) / scale
    num_agreeing = _count_agreeing_tokens(rows, expected_logits, tolerance)
    num_tokens = len(_PROMPTS) * _NUM_NEW_TOKENS

    if engine is reference:
        detail = "the reference"
    else:
        detail = f"{compared} differ by {relative_error:.1e} (limit {tolerance:.0e})"
    detail += f" · {num_agreeing} of {num_tokens} tokens agree"
    has_passed = relative_error <= tolerance and num_agreeing == num_tokens
    return BackendTrial(backend.name, layout, "passed" if has_passed else "wrong", detail)


def _score_logits(engine: Engine, rows: Sequence[Completion]) -> list[Array]:
    """Returns the engine's logits over each row's prompt and answer."""
    texts = [(*row.prompt_token_ids, *row.token_ids) for row in rows]
    return [np.asarray(scored.logits) for scored in engine.score(texts, logits=True)]


def _score_logprobs(engine: Engine, rows: Sequence[Completion]) -> list[Array]:
    """Returns the engine's log probability of each token in each row's prompt and answer."""
    texts = [(*row.prompt_token_ids, *row.token_ids) for row in rows]
    return [np.asarray(scored.logprobs) for scored in engine.score(texts)]


def _count_agreeing_tokens(rows: Sequence[Completion], expected_logits: Sequence[Array], tolerance: float) -> int:
    """Returns how many generated tokens are the reference's most likely one, or nearly tie with it."""
    count = 0
    for row, row_logits in zip(rows, expected_logits, strict=True):
        answer_logits = row_logits[len(row.prompt_token_ids) - 1 :]
        for token, logits in zip(row.token_ids, answer_logits, strict=True):
            if logits.max() - logits[token] <= 4 * tolerance * logits.std():
                count += 1
    return count


def _tensor_shapes() -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of the tiny model's tensors, by its published name."""
    kv_width = _HIDDEN_SIZE // _NUM_HEADS * _NUM_KV_HEADS
    layer_shapes = {
        "input_layernorm": (_HIDDEN_SIZE,),
        "post_attention_layernorm": (_HIDDEN_SIZE,),
        "self_attn.q_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE),
        "self_attn.o_proj": (_HIDDEN_SIZE, _HIDDEN_SIZE),
        "self_attn.k_proj": (kv_width, _HIDDEN_SIZE),
        "self_attn.v_proj": (kv_width, _HIDDEN_SIZE),
        "mlp.gate_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.up_proj": (_INTERMEDIATE_SIZE, _HIDDEN_SIZE),
        "mlp.down_proj": (_HIDDEN_SIZE, _INTERMEDIATE_SIZE),
    }
    shapes = {}
    for layer in range(_NUM_LAYERS):
        for module, shape in layer_shapes.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
    shapes["model.embed_tokens.weight"] = (_VOCAB_SIZE, _HIDDEN_SIZE)
    shapes["lm_head.weight"] = (_VOCAB_SIZE, _HIDDEN_SIZE)
    shapes["model.norm.weight"] = (_HIDDEN_SIZE,)
    return shapes


def _write_model(folder: Path) -> None:
    """Writes a tiny random Llama in Hugging Face's format, since some backends read nothing else."""
    random = np.random.default_rng(0)
    shapes = _tensor_shapes()
    folder.mkdir()
    with safetensors_writer(folder / "model.safetensors", len(shapes)) as write:
        for name, shape in shapes.items():
            mean = 1.0 if len(shape) == 1 else 0.0  # the vectors are norms' weights
            # At this scale every layer moves the logits, so a fault in any of them shows.
            weight: Array = random.normal(mean, shape[-1] ** -0.5, shape)
            write(name, weight.astype(np.float16))

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "float16",
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": _INTERMEDIATE_SIZE,
        "num_attention_heads": _NUM_HEADS,
        "num_key_value_heads": _NUM_KV_HEADS,
        "num_hidden_layers": _NUM_LAYERS,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_bytes(to_json(config))
    (folder / "tokenizer_config.json").write_bytes(to_json({"tokenizer_class": "PreTrainedTokenizerFast"}))
    vocabulary = {str(token_id): token_id for token_id in range(_VOCAB_SIZE)}
    Tokenizer(models.WordLevel(vocabulary, "0")).save(str(folder / "tokenizer.json"))
