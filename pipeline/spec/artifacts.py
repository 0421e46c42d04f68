"""What a checkpoint and an engine are made from. A cache key is the digest of one of these."""

from pathlib import PurePath
from typing import Any, Literal, Self

import msgspec
from msgspec import field
from msgspec.structs import replace

from pipeline.spec.base import Dtype, Frozen, KvCache
from pipeline.spec.hardware import Target
from pipeline.spec.model import Layout, ModelSpec

MANIFEST_VERSION = 1
RANDOM_WEIGHTS = "random"
UNAVAILABLE_WEIGHTS = "unavailable"  # stands for weights that are out of reach, in a Plan that will not be run
PREFILL_CHUNK = 256  # the most prompt tokens in one forward step on a CPU
MAX_LOGITS_PER_STEP = 64  # the most tokens that get logits in a step; each has one for the whole vocabulary


class Limits(Frozen, frozen=True):
    """The largest batch, prompt, sequence and beam search that an engine takes."""

    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_beam_width: int

    @property
    def slots(self) -> int:
        """Returns the most sequences that run at once, counting each beam."""
        return self.max_batch_size * self.max_beam_width

    @property
    def chunk(self) -> int:
        """Returns the most prompt tokens in one step of a chunked prefill."""
        return min(PREFILL_CHUNK, self.max_seq_len)

    @property
    def num_logits(self) -> int:
        """Returns the most tokens that get logits in one step."""
        return min(MAX_LOGITS_PER_STEP, self.max_seq_len)


class Quantization(Frozen, frozen=True):
    """How the builder quantizes weights that were published as floats."""

    weights: Literal["int8", "int4", "fp8"]
    group_size: int
    method: Literal["search", "round"]

    def uses_scale_search(self, bits: int) -> bool:
        """Returns whether scales are searched for at this width, which is only at 4 bits: at 8 it gains too little."""
        return self.method == "search" and bits == 4


class Packing(Frozen, frozen=True):
    """How a model's publisher quantized it."""

    format: Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "fp8", "mxfp4"]
    number: Literal["int", "float"]
    bits: int
    group_size: int | None  # the input channels that share a scale; None is all of them
    group_rows: int = 1  # the output channels that share a scale
    symmetric: bool = True
    reordered: bool = False  # a group's input channels are not adjacent, as with GPTQ's act-order
    modules: tuple[str, ...] = ()  # the modules that are quantized
    but: tuple[str, ...] = ()  # the exceptions to `modules`, each as "layer.module"

    @property
    def width(self) -> int:
        """Returns how many bits one quantized value is stored in: 4 or 8."""
        return 4 if self.bits <= 4 else 8

    @property
    def precision(self) -> str:
        """Returns the name of the weights' type, such as int4 or fp8. An mxfp4 value is stored in 8 bits."""
        if self.format == "mxfp4":
            return self.format
        number_type = "int" if self.number == "int" else "fp"
        return f"{number_type}{self.width}"


class CheckpointSpec(Frozen, frozen=True):
    """All that decides the bytes of a checkpoint: the model's weights, converted and split over ranks."""

    weights: str  # a hub id with its commit, a digest of the files, or RANDOM_WEIGHTS
    adapter: str | None
    model: ModelSpec
    parallel: Layout
    dtype: Dtype
    versions: dict[str, str]
    packing: Packing | None = None
    split_embedding: bool = False  # the embedding is split by vocabulary like the head, for a builder that needs that
    kv_scales: bool = False  # the checkpoint holds an FP8 KV cache's scales, for a builder that reads them there
    # The adapter has `target_parameters`. In the key, so that no checkpoint which merged those wrongly is reused.
    adapts_parameters: bool = False


class FolderSpec(Frozen, frozen=True):
    """What decides a Hugging Face folder that the build stage writes, beside the weights and their quantization."""

    side_files: str  # a digest of the configs, tokenizer and code that are copied into it
    dtype: Dtype  # the dtype that its config.json names, and that merged weights are stored in
    versions: dict[str, str]
    outlined: str | None = None  # the architecture's name, if no family describes it


class EngineSpec(Frozen, frozen=True):
    """All that decides what an engine computes, and so its key in the cache."""

    checkpoint: CheckpointSpec
    backend: str
    limits: Limits
    quantization: Quantization | None
    tokenizer: str | None  # digest of the files that travel with the engine
    end_token_ids: tuple[int, ...]
    target: Target | None = None
    versions: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # the backend's own `Options`, as they are stored
    # The longest text that the engine can score, where that is not max_seq_len. 0 means that it has no prompt logits.
    max_scored_len: int | None = None
    kv_cache: KvCache = "auto"
    # The fields of generation_config.json that change an answer. They travel with the engine, as its tokenizer does.
    generation_config: dict[str, Any] = field(default_factory=dict)
    # The narrowest type that holds the checkpoint's float matrices exactly, for a builder that `narrows_floats`, or
    # None if it is not known. It is only for forecasts, and is in no key: a download can make it known.
    lossless_dtype: Dtype | None = None
    folder: FolderSpec | None = None  # set if the backend loads a folder that we write, in place of the published one
    takes_any_limits: bool = False  # the built files do not depend on `limits`, which are applied when they are loaded

    @property
    def artifact(self) -> "EngineSpec":
        """Returns the spec whose digest is the build's cache key.

        An engine that `takes_any_limits` has placeholders for them. A Hugging Face folder also serves every layout,
        device and runtime version, so its spec has none of those.
        """
        context_len = self.model.max_positions
        any_limits = Limits(max_batch_size=1, max_input_len=context_len, max_seq_len=context_len, max_beam_width=1)
        if self.takes_any_limits:
            return replace(self, limits=any_limits)
        if not self.folder:
            return self
        return EngineSpec(
            checkpoint=replace(self.checkpoint, parallel=Layout(), dtype=self.folder.dtype, versions={}),
            backend=self.backend,
            limits=any_limits,
            quantization=self.quantization,
            tokenizer=self.tokenizer,
            end_token_ids=self.end_token_ids,
            generation_config=self.generation_config,
            folder=self.folder,
        )

    @property
    def model(self) -> ModelSpec:
        return self.checkpoint.model

    @property
    def rope_switch(self) -> int | None:
        """Returns the length beyond which a sequence takes LongRoPE's long factors, or None if no sequence can."""
        scaling = self.model.rope.scaling if self.model.rope else None
        if scaling and scaling.kind == "longrope" and scaling.original_positions < self.limits.max_seq_len:
            return scaling.original_positions
        return None

    @property
    def parallel(self) -> Layout:
        return self.checkpoint.parallel

    @property
    def precision(self) -> str:
        """Returns the type of the weights: as they were published, as the builder quantizes them, or as floats."""
        if self.checkpoint.packing:
            return self.checkpoint.packing.precision
        if self.quantization:
            return self.quantization.weights
        if self.model.sizes and self.model.sizes.published_precisions:
            return self.model.sizes.published_precisions[0]
        return self.checkpoint.dtype


class BackendOptions(Frozen, frozen=True, omit_defaults=True):
    """The base of a backend's typed `EngineSpec.options`. A field that has a default is in the key only when set."""

    @classmethod
    def of(cls, engine: EngineSpec) -> Self:
        """Returns the engine's options as this type."""
        return msgspec.convert(engine.options, cls)


class Source(Frozen, frozen=True):
    """Where the weights were found. No cache key includes this, so a model's folder may move."""

    name: str
    revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None

    @property
    def model_title(self) -> str:
        """Returns the model's hub id, or the name of its folder."""
        return _title(self.name)

    @property
    def adapter_title(self) -> str | None:
        """Returns the adapter's hub id or the name of its folder, or None without an adapter."""
        return self.adapter and _title(self.adapter)

    @property
    def title(self) -> str:
        """Returns the model's name for a server. It includes the adapter, so a fine-tune is not taken for its base."""
        return f"{self.model_title}+{PurePath(self.adapter).name}" if self.adapter else self.model_title


def _title(name: str) -> str:
    """Returns a hub id as it is, and only the last part of a folder's path, which is private to this machine."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


class FileStamp(Frozen, frozen=True):
    """The size and digest by which a file of an artifact is verified."""

    size: int
    digest: str


class MeasuredMemory(Frozen, frozen=True):
    """What a builder reported of one rank's engine, in bytes. No cache key includes this."""

    weights: int
    scratch: dict[str, int]  # the scratch memory of each optimization profile
    host_memory: int  # the peak host memory of the process that built the engine


class Manifest(Frozen, frozen=True, omit_defaults=True):
    """The file that describes a cached checkpoint or engine: what it was made from, and which files it has."""

    format_version: int
    kind: str
    key: str
    created: str
    source: Source
    # The spec that `key` is the digest of. It is kept as written, so that the key can be checked whatever fields later
    # releases add.
    inputs: dict[str, Any]
    files: dict[str, FileStamp]
    measured: tuple[MeasuredMemory, ...] = ()  # what the builder reported, with one entry for each rank
