"""In the reference's own process: answers each question, into its file."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from pipeline.backends import backend
from pipeline.errors import Failed
from pipeline.evaluation.reference import Question, ReferenceRequest, Window
from pipeline.evaluation.reference.layers import layer_models
from pipeline.evaluation.reference.models import load_reference
from pipeline.models.sharding import scaled_span, shards
from pipeline.quant import rows_by_bits
from pipeline.spec.artifacts import EngineSpec, Quantization
from pipeline.spec.base import Array
from pipeline.spec.model import Layout
from pipeline.system.host import host_cores
from pipeline.text import first_line

_ROWS = 256  # widened or rounded at once; in float32, torch's sum over the vocabulary is biased by 1e-5
_ENDS_WITH_VALUES = ("v_proj", "c_attn", "query_key_value")
_LEFT_AS_THEY_ARE = re.compile(r".*(vision_tower|multi_modal_projector).*|.*\.(gate|router)")


class _Reading(NamedTuple):
    """One window of a question, which takes one forward pass."""

    file: str
    question: Question
    window: Window
    device: str

    def token_ids(self, begin: int, end: int) -> Any:
        ids = np.frombuffer(self.question.token_ids, np.int32)[begin:end]
        return torch.tensor(ids, dtype=torch.int64, device=self.device)

    @property
    def input_ids(self) -> Any:
        return self.token_ids(self.window.begin, self.window.end - 1)[None]


def answer(request: ReferenceRequest, _: object) -> None:
    if request.device == "cpu":
        _answer(request)
        return
    try:
        # CUDA's fused attention multiplies float32 on tensor cores, in TF32 parts.
        with torch.cuda.device(request.device), sdpa_kernel(SDPBackend.MATH):
            _answer(request)
    except RuntimeError as error:  # too little memory, or a torch with no kernels for this GPU
        cause = first_line(error).partition(" GPU ")[0].rstrip(".")  # torch goes on about its allocator
        raise Failed(f"on {request.device}: {cause}. Try evaluate.reference_device=cpu.") from error


def _answer(request: ReferenceRequest) -> None:
    # Rounding changes the weights in place, so the questions that need it come last.
    questions = sorted(request.questions.items(), key=lambda item: item[1].rounded)
    readings = [
        _Reading(file, question, window, request.device) for file, question in questions for window in question.windows
    ]
    outputs = _by_layer(request, readings) if request.layers else _at_once(request, readings)
    for file, question in questions:
        np.save(file, np.concatenate([next(outputs) for _ in question.windows]))


def _at_once(request: ReferenceRequest, readings: Sequence[_Reading]) -> Iterator[Array]:
    model = load_reference(request).to(request.device)
    for reading in _with_rounding(model, request, readings, round_head=True):
        yield _output(model, reading)


def _by_layer(request: ReferenceRequest, readings: Sequence[_Reading]) -> Iterator[Array]:
    """Yields what `_at_once` does. Every layer is loaded once for each batch of readings."""
    for batch in _batches(readings, request.held_tokens):
        hidden_states: list[Any] = [None] * len(batch)
        for layer in layer_models(request):
            for place, reading in enumerate(_with_rounding(layer.model, request, batch, round_head=layer.is_last)):
                if layer.is_last:
                    with layer.reading(hidden_states[place]):
                        output = _output(layer.model, reading)
                    yield output
                else:
                    with torch.inference_mode():
                        hidden_states[place] = layer.hidden_states(reading.input_ids, hidden_states[place])


def _batches(readings: Sequence[_Reading], most_tokens: int) -> Iterator[list[_Reading]]:
    batch: list[_Reading] = []
    tokens = 0
    for reading in readings:
        length = reading.window.end - reading.window.begin
        if batch and tokens + length > most_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(reading)
        tokens += length
    yield batch


def _with_rounding(
    model: Any, request: ReferenceRequest, readings: Sequence[_Reading], *, round_head: bool
) -> Iterator[_Reading]:
    """Yields the readings, and rounds the model's weights before the first that asks for that."""
    is_rounded = False
    for reading in readings:
        if reading.question.rounded and not is_rounded:
            assert request.engine, "a rounded question comes with its engine"
            assert request.engine.quantization, "and that is quantized"
            round_weights(model, request.engine, request.engine.quantization, round_head=round_head)
            is_rounded = True
        yield reading


def _output(model: Any, reading: _Reading) -> Array:
    """Returns the logits of the window's scored tokens, or else their total log probability."""
    window = reading.window
    kept = window.end - window.first
    with torch.inference_mode():
        logits = model(input_ids=reading.input_ids, logits_to_keep=kept, use_cache=False).logits[0, -kept:]
    if reading.question.keep_logits:
        return np.asarray(logits.float().cpu())
    parts = zip(logits.split(_ROWS), reading.token_ids(window.first, window.end).split(_ROWS), strict=True)
    losses = (torch.nn.functional.cross_entropy(rows.double(), due, reduction="sum") for rows, due in parts)
    return np.array([-sum(map(float, losses))])


def round_weights(reference: Any, engine: EngineSpec, how: Quantization, *, round_head: bool = True) -> None:
    """Gives the reference the weights that a quantized engine should hold, so that what still differs is a fault.

    It shares the quantizer with the builder, but finds each matrix by transformers' own names.
    """
    (whole,) = shards(engine.model, Layout())
    with ThreadPoolExecutor(host_cores()) as pool:
        for name, weight in _matrices(reference).items():
            if "lm_head" in name and not round_head:
                continue
            kind = ".qkv" if name.endswith(_ENDS_WITH_VALUES) else name
            for rows, bits in rows_by_bits(how, engine.model, whole, kind, len(weight)):
                runs = weight[rows.start : rows.stop].split(_ROWS)
                if name.endswith("query_key_value"):  # GPT-NeoX's go head by head
                    heads = weight.view(-1, 3, engine.model.head_size, weight.shape[1])
                    thirds = heads[:, 3 * rows.start // len(weight) : 3 * rows.stop // len(weight)]
                    runs = [run for head in thirds for run in head]
                inputs = _inputs_by_rank(engine, name, weight.shape[1])
                blocks = [share for run in runs if len(run) for share in run.split(inputs, dim=1)]
                list(pool.map(partial(_round, engine, how, bits), blocks))


def _matrices(reference: Any) -> dict[str, Any]:
    """Each as [out, in], with any adapter merged into it, and tied to nothing."""
    for module in reference.modules():
        if isinstance(module, torch.nn.Embedding):
            module.weight = torch.nn.Parameter(module.weight.clone())
    if hasattr(reference, "merge_and_unload"):
        reference = reference.merge_and_unload()
    matrices = {
        name.replace("embed_out", "lm_head"): module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        for name, module in reference.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not _LEFT_AS_THEY_ARE.fullmatch(name)
    }
    for name, experts in reference.named_parameters():
        if experts.ndim == 3 and ".experts." in name:
            flipped = reference.config.model_type == "gpt_oss"
            matrices |= {f"{index}.{name}": each.T if flipped else each for index, each in enumerate(experts.data)}
    return matrices


def _inputs_by_rank(engine: EngineSpec, name: str, inputs: int) -> list[int]:
    """A block's last projection is split by its inputs, and each rank's groups begin with its own share."""
    model = engine.model
    ranks = shards(model, Layout(tp=engine.parallel.tp))
    if name.endswith(("o_proj", "attn.c_proj", "attention.dense")):
        return [len(rank.heads) * model.head_size for rank in ranks]
    if name.endswith(("down_proj", "mlp.c_proj", "dense_4h_to_h", ".w2")):
        return [len(scaled_span(rank.mlp, inputs, model.intermediate_size)) for rank in ranks]
    return [model.hidden_size]


def _round(engine: EngineSpec, how: Quantization, bits: int, block: Any) -> None:
    stored = block.to(getattr(torch, engine.checkpoint.dtype)).cpu().float().numpy()
    quantizer = backend(engine.backend).quantizer
    assert quantizer, "no other backend is asked for this"
    rounded = quantizer(stored, bits, how, engine.checkpoint.dtype)
    block.copy_(torch.from_numpy(rounded.restored()[:, : block.shape[1]]))
