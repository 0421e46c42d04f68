"""The quantization schemes that `LLM` loads: the GPUs that have kernels for each, and the splits that suit it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.version import Version

from pipeline.backends.published import has_folder
from pipeline.backends.rules import even_tp_sizes, option_problem, split_problem, uneven_split_cause
from pipeline.backends.trtllm.options import TrtllmOptions
from pipeline.backends.trtllm.toolchain import planned_release
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.opening import open_base_folder
from pipeline.models.packed.config import declared_quantization
from pipeline.spec.artifacts import EngineSpec

_AMPERE = (80, 86, 87)
_ADA = (89,)
_HOPPER = (90,)
_SM100 = (100, 103)
_SM120 = (120, 121)
# The GPUs that run each scheme, from upstream's docs/source/features/quantization.md.
# A newer GPU does not always run more. gpt-oss's MXFP4 also runs on Hopper, with 16-bit activations.
SCHEME_SMS = {
    "FP8": _ADA + _HOPPER + _SM100 + _SM120,
    "FP8_PER_CHANNEL_PER_TOKEN": _HOPPER,
    "FP8_BLOCK_SCALES": _HOPPER + _SM100,
    "W4A16_AWQ": _AMPERE + _ADA + _HOPPER,
    "W4A8_AWQ": _ADA + _HOPPER,
    "NVFP4": _SM100 + _SM120,
    "mxfp4": _HOPPER + _SM100 + _SM120,
}
_AWQ_ON_SM100 = Version("1.3.0rc0")
_BLOCK_SIZES = {"FP8_BLOCK_SCALES": 128, "NVFP4": 16}  # channels that share a scale. An AWQ folder states its own
_EXPERT_EP = "moe_expert_parallel_size"
_EXPERT_TP = "moe_tensor_parallel_size"


def supported_sms(scheme: str, engine: EngineSpec) -> tuple[int, ...]:
    """Returns the architectures on which the engine's release of TensorRT-LLM runs the scheme."""
    if scheme.endswith("_AWQ") and planned_release(engine) >= _AWQ_ON_SM100:
        return SCHEME_SMS[scheme] + _SM100
    return SCHEME_SMS[scheme]


class _ShardedWidths(NamedTuple):
    """What tensor parallelism divides, in channels. A rank's share of each must be whole blocks."""

    block_size: int
    dense: dict[str, int]  # the widths outside the experts, by the name that messages use
    num_experts: int
    expert_width: int

    def can_shard_experts(self, tp: int) -> bool:
        """Returns whether each expert can be split among `tp` ranks in whole blocks."""
        return tp == 1 or self.expert_width % (tp * self.block_size) == 0

    def needs_expert_parallelism(self, tp: int) -> bool:
        """Returns whether each rank should hold whole experts, since its slice of every expert would cut a block."""
        return not self.can_shard_experts(tp) and self.num_experts % tp == 0

    def unaligned_share(self, tp: int) -> str | None:
        """Returns in words the first of a rank's shares that ends inside a block, or None if none does."""
        if tp == 1:
            return None
        for name, width in self.dense.items():
            if width % (tp * self.block_size):
                return f"{width / tp:,g} {name} channels"
        if not self.can_shard_experts(tp) and not self.needs_expert_parallelism(tp):
            return f"{self.expert_width / tp:,g} channels of each expert"
        return None


def expert_layout(engine: EngineSpec, settings: Settings) -> dict[str, Any]:
    """Returns `LLM`'s arguments for expert parallelism, if tp would otherwise cut the experts' blocks.

    The result is empty if it would not, or if `backend.options` already says how to split the experts.
    """
    tp = engine.parallel.tp
    if tp == 1 or {_EXPERT_EP, _EXPERT_TP} & (settings.backend.options or {}).keys():
        return {}
    if _sharded_widths(engine, settings).needs_expert_parallelism(tp):
        return {_EXPERT_EP: tp, _EXPERT_TP: 1}
    return {}


def split_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem for each split that cuts a block of weights with one scale, or contradicts `parallel.tp`."""
    model = engine.model
    tp = engine.parallel.tp
    if uneven_split_cause(model, tp):  # `check_layout` refuses it
        return
    widths = _sharded_widths(engine, config.settings)
    rule = f"{TrtllmOptions.of(engine).quant_algo} weights are split only in blocks of {widths.block_size}"
    share = widths.unaligned_share(tp)
    if share:
        valid_sizes = [size for size in even_tp_sizes(model) if not widths.unaligned_share(size)]
        yield split_problem(config, "parallel.tp", f"gives a rank {share}, and {rule}", valid_sizes)

    options = config.settings.backend.options or {}
    stated = {name: options[name] for name in (_EXPERT_EP, _EXPERT_TP) if name in options}
    for name, size in stated.items():
        if type(size) is not int or size < 1 or tp % size:
            yield option_problem(config, name, f"={size}, which does not divide parallel.tp={tp}")
            continue
        expert_tp = size if name == _EXPERT_TP else tp // size
        if name == _EXPERT_TP and stated.get(_EXPERT_EP, tp // size) != tp // size:
            yield option_problem(config, name, f"={size}, but {_EXPERT_EP} × {_EXPERT_TP} must be parallel.tp={tp}")
        elif not widths.can_shard_experts(expert_tp):
            yield option_problem(config, name, f"={size}, which cuts each expert inside a block: {rule}")


def _sharded_widths(engine: EngineSpec, settings: Settings) -> _ShardedWidths:
    """Returns the widths that tensor parallelism divides, with the block size of the model's scheme.

    For weights that have no blocks it lists no widths, so that every split passes.
    """
    model = engine.model
    options = TrtllmOptions.of(engine)
    scheme = options.quant_algo or ""
    if scheme.endswith("_AWQ"):
        block = _awq_group_size(engine, settings)
    elif scheme in _BLOCK_SIZES:
        block = _BLOCK_SIZES[scheme]
    else:
        return _ShardedWidths(1, {}, 0, 0)
    if options.outlined:  # its other widths are only estimates
        published, _ = _published_config(engine, settings)
        return _ShardedWidths(block, {}, *_expert_shape(published))
    dense = {"attention": model.num_heads * model.head_size}
    if not model.experts:
        return _ShardedWidths(block, dense | {"MLP": model.intermediate_size}, 0, 0)
    return _ShardedWidths(
        block, dense | {"MLP": model.experts.dense_size}, model.experts.count, model.intermediate_size
    )


def _expert_shape(config: Fields) -> tuple[int, int]:
    """Returns the number of experts and the width of each, or zeros for a dense model."""
    fields = Fields(config.get("text_config", dict[str, Any], config.raw), config.where)
    experts = max(fields.get(name, int, 0) for name in ("n_routed_experts", "num_local_experts", "num_experts"))
    if experts < 1:
        return 0, 0
    return experts, fields.size("moe_intermediate_size", fields.size("intermediate_size", 0))


def _awq_group_size(engine: EngineSpec, settings: Settings) -> int:
    """Returns the group size that an AWQ model states, or the default of 128."""
    scheme = declared_quantization(*_published_config(engine, settings))
    return scheme.fields.size("group_size", 128) if scheme else 128


def _published_config(engine: EngineSpec, settings: Settings) -> tuple[Fields, Folder | None]:
    """Returns config.json's fields and the model's folder, or a preset's shape and None if there is no folder."""
    if not has_folder(engine, settings):
        return Fields(dict(settings.model.shape or {}), "model.shape"), None
    folder = open_base_folder(settings.model)
    return Fields(folder.json("config.json"), f"config.json of {folder.name}"), folder
