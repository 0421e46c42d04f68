"""The reference: transformers, in a process of its own, with its outputs cached."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pipeline.models.published import open_source
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype, Frozen
from pipeline.spec.evaluation import ParityPlan
from pipeline.spec.plan import Plan
from pipeline.spec.work import ScoreRequest
from pipeline.store.cache import CacheEntry
from pipeline.store.digests import digest_of
from pipeline.store.locks import hold_leases
from pipeline.system.gpus import device_order_env
from pipeline.system.processes import SubprocessCall
from pipeline.text import MIB

_FILE = "output.npy"
# TF32 has only float16's precision. torch leaves it off, but NVIDIA's containers turn it on through the environment.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
HIDDEN_STATE_BYTES = 512 * MIB  # the most that is kept between two layers, when they are loaded one at a time


class ScoringWindow(NamedTuple):
    """Tokens [begin, end) are read together, and those from `first` on are scored."""

    begin: int
    first: int
    end: int


class ReferenceQuery(Frozen, frozen=True):
    """Asks for the logits of the scored tokens, or else for each window's log probability."""

    token_ids: bytes  # int32, since a text may have millions
    windows: list[ScoringWindow]
    keep_logits: bool
    rounded: bool = False  # with the weights quantized as the engine's should be

    @staticmethod
    def of_sample(readings: Sequence[ScoreRequest]) -> "ReferenceQuery":
        """Each reading begins with the tokens of the one before it."""
        ids = np.array([*readings[-1].token_ids[:-1], 0], np.int32)  # no logit depends on the last, so nor does the key
        windows = [ScoringWindow(0, reading.start, len(reading.token_ids)) for reading in readings]
        return ReferenceQuery(ids.tobytes(), windows, keep_logits=True)


class ReferenceRequest(Frozen, frozen=True):
    folder: str
    weight_files: list[str]
    adapter: str | None
    variant: str
    dtype: Dtype
    queries: dict[str, ReferenceQuery]  # by the file to write
    engine: EngineSpec | None = None  # for rounded questions
    layers: int = 0  # how many there are, if they are to be loaded one at a time
    max_batch_tokens: int = 0  # the most tokens whose hidden states are then kept between two layers
    device: str = "cpu"  # as torch names it


@contextmanager
def reference_outputs(
    plan: Plan, questions: Sequence[ReferenceQuery], scratch: Path, log: Path, say: Callable[[str], None]
) -> Iterator[list[Path]]:
    """A file for each question. Only those that are not in the cache are computed."""
    engine, spec, parity = plan.engine, plan.engine.checkpoint, plan.evaluation.parity
    assert parity, "planning finds out whether the reference can run only for that check"
    dtype = parity.reference_dtype
    folder, adapter = open_source(plan.source, spec)
    shared = {
        "weights": spec.weights,
        "adapter": spec.adapter,
        "config": digest_of(folder.json("config.json")),
        "variant": spec.model.variant,
        "dtype": dtype,
        "versions": {"format": "2", "transformers": version("transformers"), "torch": version("torch")},
    }
    if parity.reference_gpu is not None:  # its sums round differently
        shared["device"] = "cuda"
    if spec.model.score_cap:  # an entry without this may come from a fused attention, which has no cap
        shared["attention"] = "eager"
    rounding = {
        "rounding": digest_of([engine.quantization, engine.backend, engine.versions, spec.parallel.tp, spec.dtype])
    }
    keyed = (shared | {"question": digest_of(asked)} | (rounding if asked.rounded else {}) for asked in questions)
    entries = [CacheEntry(Path(plan.cache_dir), "reference", inputs) for inputs in keyed]
    with hold_leases(entry.path for entry in entries):
        missing = {
            entry.key: (entry, asked) for entry, asked in zip(entries, questions, strict=True) if entry.find_damage()
        }
        outputs = {entry.key: entry.path / _FILE for entry in entries}
        if missing:
            say(f"running transformers in {dtype}{describe_placement(parity)}")
            files = [folder.fetch(name).name for name in weight_files(folder)]
            wanted = {str(scratch / f"{key}.npy"): asked for key, (_, asked) in missing.items()}
            adapter_dir = str(adapter.folder.path) if adapter else None
            request = ReferenceRequest(str(folder.path), files, adapter_dir, spec.model.variant, dtype, wanted, engine)
            if parity.reference_by_layer:
                held_tokens = HIDDEN_STATE_BYTES // (4 * spec.model.hidden_size)
                request = replace(request, layers=spec.model.num_layers, max_batch_tokens=held_tokens)
            if parity.reference_gpu is not None:
                request = replace(request, device=f"cuda:{parity.reference_gpu}")
            with SubprocessCall(
                "pipeline.evaluation.reference.forward:run_reference",
                request,
                "The reference",
                log,
                _ENVIRONMENT | device_order_env(),
            ) as call:
                call.recv()
            for key, (entry, _) in missing.items():
                outputs[key] = scratch / f"{key}.npy"
                try:
                    entry.build_if_missing(partial(_copy_in, outputs[key]), plan.source, say)
                except OSError as error:  # a read-only cache, or another user's entry
                    say(f"not caching the reference's output: {error.strerror}")
        yield [outputs[entry.key] for entry in entries]


def describe_placement(parity: ParityPlan) -> str:
    """Returns where and how the reference computes, as words to follow its dtype."""
    where = "" if parity.reference_gpu is None else f" on GPU {parity.reference_gpu}"
    return f"{where}, a layer at a time" if parity.reference_by_layer else where


def _copy_in(file: Path, folder: Path) -> None:
    shutil.copyfile(file, folder / _FILE)
