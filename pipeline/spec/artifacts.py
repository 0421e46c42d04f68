"""What a checkpoint and an engine are made from. A cache key is the digest of one of these."""

from pathlib import PurePath
from typing import Any, Literal, Self

import msgspec
from msgspec import field

from pipeline.spec.base import Dtype, Frozen, KvCache
from pipeline.spec.hardware import Target
from pipeline.spec.model import Layout, ModelSpec

MANIFEST_VERSION = 1
RANDOM_WEIGHTS = "random"
UNAVAILABLE_WEIGHTS = "unavailable"  # stands for weights that cannot be had, in a Plan that will not be run
PREFILL_CHUNK = 256  # most prompt tokens in one forward step on a CPU
MAX_LOGITS_PER_STEP = 64  # most of those that get logits, each as wide as the vocabulary


class Limits(Frozen, frozen=True):
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_beam_width: int

    @property
    def slots(self) -> int:
        """Sequences that the KV cache holds."""
        return self.max_batch_size * self.max_beam_width

    @property
    def chunk(self) -> int:
        return min(PREFILL_CHUNK, self.max_seq_len)

    @property
    def num_logits(self) -> int:
        return min(MAX_LOGITS_PER_STEP, self.max_seq_len)


class Quantization(Frozen, frozen=True):
    weights: Literal["int8", "int4", "fp8"]
    group_size: int
    method: Literal["search", "round"]

    def uses_scale_search(self, bits: int) -> bool:
        """At 8 bits a search gains too little."""
        return self.method == "search" and bits == 4


class Packing(Frozen, frozen=True):
    """How a model's publisher quantized it."""

    format: Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "fp8", "mxfp4"]
    number: Literal["int", "float"]
    bits: int
    group_size: int | None  # inputs that share a scale; None is all of them
    group_rows: int = 1  # and outputs
    symmetric: bool = True
    reordered: bool = False  # a group's inputs are not neighbours
    modules: tuple[str, ...] = ()  # those that are quantized,
    but: tuple[str, ...] = ()  # but for these, as "layer.module"

    @property
    def width(self) -> int:
        """The bits that a level is kept in."""
        return 4 if self.bits <= 4 else 8

    @property
    def precision(self) -> str:
        if self.format == "mxfp4":
            return self.format
        return f"{'int' if self.number == 'int' else 'fp'}{self.width}"


class CheckpointSpec(Frozen, frozen=True):
    weights: str  # a hub id with its commit, a digest of the files, or RANDOM_WEIGHTS
    adapter: str | None
    model: ModelSpec
    parallel: Layout
    dtype: Dtype
    versions: dict[str, str]
    packing: Packing | None = None
    split_embedding: bool = False  # by vocabulary, like the head, for a builder that demands it
    kv_scales: bool = False  # it holds those of an FP8 KV cache, for a builder that reads them there
    # The adapter has `target_parameters`. In the key, so that no checkpoint which merged those wrongly is reused.
    adapts_parameters: bool = False


class EngineSpec(Frozen, frozen=True):
    checkpoint: CheckpointSpec
    backend: str
    limits: Limits
    quantization: Quantization | None
    tokenizer: str | None  # digest of the files that travel with the engine
    end_token_ids: tuple[int, ...]
    target: Target | None = None
    versions: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # the backend's own `Options`, as they are stored
    # The longest text that it can score, where that is not max_seq_len. 0: it has no prompt logits.
    max_scored_len: int | None = None
    kv_cache: KvCache = "auto"
    # The fields of the model's file that change an answer. They travel with the engine, as its tokenizer does.
    generation_config: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> ModelSpec:
        return self.checkpoint.model

    @property
    def rope_switch(self) -> int | None:
        """The length beyond which a sequence takes longrope's long factors, if the limits let one get there."""
        scaling = self.model.rope.scaling if self.model.rope else None
        if scaling and scaling.kind == "longrope" and scaling.original_positions < self.limits.max_seq_len:
            return scaling.original_positions
        return None

    @property
    def parallel(self) -> Layout:
        return self.checkpoint.parallel

    @property
    def precision(self) -> str:
        if packing := self.checkpoint.packing:
            return packing.precision
        return self.quantization.weights if self.quantization else self.checkpoint.dtype


class BackendOptions(Frozen, frozen=True, omit_defaults=True):
    """What else a backend's builder is told. Like any field, one that has a default is in the key only when set."""

    @classmethod
    def of(cls, engine: EngineSpec) -> Self:
        return msgspec.convert(engine.options, cls)


class Source(Frozen, frozen=True):
    """Where the weights were found. It is in no key, so a model folder may move."""

    name: str
    revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None

    @property
    def model_title(self) -> str:
        return _title(self.name)

    @property
    def adapter_title(self) -> str | None:
        return self.adapter and _title(self.adapter)

    @property
    def title(self) -> str:
        """What a server calls it. The adapter shows, so that a fine-tune is not taken for its base."""
        return f"{self.model_title}+{PurePath(self.adapter).name}" if self.adapter else self.model_title


def _title(name: str) -> str:
    """A hub id, or a folder's own name: where it lies is this machine's business."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


class FileStamp(Frozen, frozen=True):
    size: int
    digest: str


class MeasuredMemory(Frozen, frozen=True):
    """What a builder reported of one rank's engine, in bytes. It is in no key."""

    weights: int
    scratch: dict[str, int]  # by profile
    host_memory: int  # the peak of the process that built it


class Manifest(Frozen, frozen=True, omit_defaults=True):
    format_version: int
    kind: str
    key: str
    created: str
    source: Source
    # Kept as written, so that the key can be checked whatever fields later releases add.
    inputs: dict[str, Any]
    files: dict[str, FileStamp]
    measured: tuple[MeasuredMemory, ...] = ()  # by rank
