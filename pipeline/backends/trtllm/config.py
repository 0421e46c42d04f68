"""Reads the config.json of a TensorRT-LLM engine or checkpoint, in the current form or that of 2023."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import local_folder
from pipeline.spec.artifacts import Limits
from pipeline.spec.base import Frozen
from pipeline.spec.model import Layout
from pipeline.text import MIB

CONFIG_VERSION = 1
_MAX_CONFIG_BYTES = 16 * MIB  # a larger file is no config, and may be a whole engine, so it is not read
_PARALLEL_SIZE = Annotated[int, msgspec.Meta(ge=1, le=64)]
# The bits of 2023's quant_mode that say how the weights are stored.
_LEGACY_QUANTIZATION = {0b1: "W4A16", 0b10: "W8A16", 0b1_0000_0000: "FP8"}


class ArtifactSizes(Frozen, frozen=True):
    """The model's dimensions, as the config states them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int


class BuildConfig(Frozen, frozen=True):
    """The limits and features that the builder recorded. A model that is no decoder has no sequence length."""

    max_batch_size: int
    max_input_len: int
    max_seq_len: int | None
    max_beam_width: int | None  # 2023's builders often left it out
    max_num_tokens: int | None
    kv_cache: str
    prompt_logits: bool
    packed: bool  # padding is removed
    fused_attention: bool

    @property
    def longest_prompt(self) -> tuple[int, str]:
        """Returns the longest prompt that the executor accepts, and the name of the field that sets that length."""
        if self.max_seq_len is None:
            return self.max_input_len, "max_input_len"
        sequence_bound = (self.max_seq_len - 1, "max_seq_len")
        if self.packed and self.fused_attention and self.max_num_tokens:
            return min(sequence_bound, (self.max_num_tokens, "max_num_tokens"))
        return min(sequence_bound, (self.max_input_len, "max_input_len"))

    @property
    def limits(self) -> Limits | None:
        """Returns the engine's limits, or None if it is no decoder."""
        if self.max_seq_len is None:
            return None
        return Limits(self.max_batch_size, self.longest_prompt[0], self.max_seq_len, self.max_beam_width or 1)


class TrtllmArtifact(Frozen, frozen=True):
    """A TensorRT-LLM engine or checkpoint, as its config.json describes it."""

    format_version: int  # the version of this description's format
    kind: Literal["engine", "checkpoint"]
    legacy: bool  # the config is in the form of 2023
    version: str | None  # the release of TensorRT-LLM that built the engine
    architecture: str
    dtype: str
    quant_algo: str | None
    parallel: Layout
    cp: int  # the degree of context parallelism
    sizes: ArtifactSizes | None
    build: BuildConfig | None
    rank_files: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return self.parallel.world_size * self.cp

    def missing_files(self, folder: Path) -> list[str]:
        """Returns the rank files that are absent or empty. The builder writes them after config.json."""
        paths = [folder / name for name in self.rank_files]
        return [path.name for path in paths if not path.is_file() or not path.stat().st_size]


def read_artifact(folder: Path, file: str = "config.json") -> TrtllmArtifact | None:
    """Returns what the config describes, or None if there is no such file or it is not TensorRT-LLM's.

    Raises Refused if the file is malformed.
    """
    path = folder / file
    if not path.is_file() or path.stat().st_size > _MAX_CONFIG_BYTES:
        return None
    fields = Fields(local_folder(folder).json(file), str(path))
    if "builder_config" in fields.raw:
        return _read_legacy(_section(fields, "builder_config"), _section(fields, "plugin_config"))
    if "pretrained_config" in fields.raw:
        build = _read_build_config(_section(fields, "build_config"))
        return _read_current(_section(fields, "pretrained_config"), build, fields.get("version", str, None))
    if "architecture" in fields.raw:
        return _read_current(fields, None, None)
    return None


def _section(fields: Fields, name: str) -> Fields:
    """Returns the fields of a nested object, which are empty if it is absent."""
    return Fields(fields.get(name, dict[str, Any], {}), f"{name} of {fields.where}")


def _read_current(model: Fields, build: BuildConfig | None, version: str | None) -> TrtllmArtifact:
    """Returns an engine in the current form, or a checkpoint if there is no `build`."""
    mapping = _section(model, "mapping")
    tp, pp, cp = (mapping.get(f"{way}_size", _PARALLEL_SIZE, 1) for way in ("tp", "pp", "cp"))
    world_size = tp * pp * cp
    suffix = "engine" if build else "safetensors"
    if mapping.size("world_size", world_size) != world_size:
        raise Refused(f"{mapping.cite('world_size')} is not tp_size × pp_size × cp_size. Convert the model again.")
    return TrtllmArtifact(
        format_version=CONFIG_VERSION,
        kind="engine" if build else "checkpoint",
        legacy=False,
        version=version,
        architecture=model.get("architecture", str),
        dtype=model.get("dtype", str),
        quant_algo=_section(model, "quantization").get("quant_algo", str, None),
        parallel=Layout(tp, pp),
        cp=cp,
        sizes=_read_sizes(model, "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
        build=build,
        rank_files=tuple(f"rank{rank}.{suffix}" for rank in range(world_size)),
    )


def _read_build_config(build: Fields) -> BuildConfig:
    """Returns the limits and features in a current engine's build_config."""
    plugins = _section(build, "plugin_config")
    input_len = build.size("max_input_len")
    default_kv_cache = "paged" if plugins.flag("paged_kv_cache", True) else "continuous"
    return BuildConfig(
        max_batch_size=build.size("max_batch_size"),
        max_input_len=input_len,
        # Up to 0.10 the output had a limit of its own.
        max_seq_len=build.size("max_seq_len", 0) or input_len + build.size("max_output_len"),
        max_beam_width=build.size("max_beam_width", 1),
        max_num_tokens=build.size("max_num_tokens", 0) or None,
        kv_cache=build.get("kv_cache_type", str, default_kv_cache).rpartition(".")[2].lower(),
        prompt_logits=build.flag("gather_context_logits", False),
        packed=plugins.flag("remove_input_padding", True),
        fused_attention=plugins.flag("context_fmha", True),
    )


def _read_legacy(builder: Fields, plugins: Fields) -> TrtllmArtifact:
    """Returns an engine in the form of 2023, from its builder_config and plugin_config."""
    name = builder.get("name", str)
    dtype = builder.get("precision", str)
    layout = Layout(
        builder.get("tensor_parallel", _PARALLEL_SIZE, 1), builder.get("pipeline_parallel", _PARALLEL_SIZE, 1)
    )
    input_len = builder.size("max_input_len")
    output_len = builder.size("max_output_len", 0)
    quant_mode = builder.get("quant_mode", int, 0)
    build = BuildConfig(
        max_batch_size=builder.size("max_batch_size"),
        max_input_len=input_len,
        max_seq_len=input_len + output_len if output_len else None,
        max_beam_width=builder.size("max_beam_width", 0) or None,
        max_num_tokens=None,  # it did not bound a prompt then
        kv_cache="paged" if plugins.flag("paged_kv_cache", False) else "continuous",
        prompt_logits=builder.flag("gather_all_token_logits", builder.flag("gather_context_logits", False)),
        packed=plugins.flag("remove_input_padding", False),
        fused_attention=plugins.flag("context_fmha_type", False),
    )
    stem = f"{name}_{dtype}_tp{layout.tp}"
    if layout.pp > 1:
        stem += f"_pp{layout.pp}"
    return TrtllmArtifact(
        format_version=CONFIG_VERSION,
        kind="engine",
        legacy=True,
        version=None,
        architecture=name,
        dtype=dtype,
        quant_algo=next((algo for bit, algo in _LEGACY_QUANTIZATION.items() if quant_mode & bit), None),
        parallel=layout,
        cp=1,
        sizes=_read_sizes(builder, "num_layers", "num_heads", "num_kv_heads"),
        build=build,
        rank_files=tuple(f"{stem}_rank{rank}.engine" for rank in range(layout.world_size)),
    )


def _read_sizes(model: Fields, layers_key: str, heads_key: str, kv_heads_key: str) -> ArtifactSizes | None:
    """Returns the model's dimensions, or None if the config lacks any that has no default."""
    if any(model.raw.get(name) is None for name in ("vocab_size", "hidden_size", layers_key, heads_key)):
        return None
    hidden_size = model.size("hidden_size")
    num_heads = model.size(heads_key)
    return ArtifactSizes(
        vocab_size=model.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=model.size("intermediate_size", 4 * hidden_size),
        num_layers=model.get(layers_key, Annotated[int, msgspec.Meta(ge=1, le=512)]),
        num_heads=num_heads,
        num_kv_heads=model.size(kv_heads_key, num_heads),
        head_size=model.size("head_size", max(1, hidden_size // num_heads)),
    )
