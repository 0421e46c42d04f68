"""The quantization schemes that `LLM` loads: the GPUs that have kernels for each, and the splits that suit it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from packaging.version import Version

from pipeline.backends.published import uses_preset_shape
from pipeline.backends.rules import option_problem, split_problem, uneven_split_cause
from pipeline.backends.trtllm.options import TrtllmOptions
from pipeline.backends.trtllm.toolchain import planned_release
from pipeline.config import Config
from pipeline.config.schema import Settings
from pipeline.errors import Problem
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.packed.config import declared_quantization
from pipeline.spec.artifacts import UNAVAILABLE_WEIGHTS, EngineSpec

_AMPERE, _ADA, _HOPPER, _SM100, _SM120 = (80, 86, 87), (89,), (90,), (100, 103), (120, 121)
# The hardware matrix in upstream's docs/source/features/quantization.md. A newer GPU does not always have more.
# gpt-oss's MXFP4 also runs on Hopper, with 16-bit activations.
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
_BLOCKS = {"FP8_BLOCK_SCALES": 128, "NVFP4": 16}  # channels that share a scale. An AWQ folder states its own
EXPERT_RANKS, EXPERT_TP = "moe_expert_parallel_size", "moe_tensor_parallel_size"


def supported_sms(scheme: str, engine: EngineSpec) -> tuple[int, ...]:
    if scheme.endswith("_AWQ") and planned_release(engine) >= _AWQ_ON_SM100:
        return SCHEME_SMS[scheme] + _SM100
    return SCHEME_SMS[scheme]


class _Widths(NamedTuple):
    """What tensor parallelism divides, in channels. A rank's share of each must be whole blocks."""

    block: int
    dense: dict[str, int]
    experts: int
    expert_width: int

    def splits_experts(self, ways: int) -> bool:
        return ways == 1 or self.expert_width % (ways * self.block) == 0

    def whole_experts(self, tp: int) -> bool:
        """Returns whether each rank should hold whole experts, since its slice of every expert would cut a block."""
        return not self.splits_experts(tp) and self.experts % tp == 0

    def cut(self, tp: int) -> str | None:
        """Returns the first share that ends inside a block, in words."""
        if tp == 1:
            return None
        for name, width in self.dense.items():
            if width % (tp * self.block):
                return f"{width / tp:,g} {name} channels"
        if not self.splits_experts(tp) and not self.whole_experts(tp):
            return f"{self.expert_width / tp:,g} channels of each expert"
        return None


def expert_layout(engine: EngineSpec, settings: Settings) -> dict[str, Any]:
    """Returns `LLM`'s arguments for expert parallelism, where tp would otherwise cut the experts' blocks."""
    tp = engine.parallel.tp
    if tp == 1 or {EXPERT_RANKS, EXPERT_TP} & (settings.backend.options or {}).keys():
        return {}
    return {EXPERT_RANKS: tp, EXPERT_TP: 1} if _widths(engine, settings).whole_experts(tp) else {}


def split_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Returns a problem for each split that would end inside a block of weights that share a scale."""
    model, tp = engine.model, engine.parallel.tp
    if uneven_split_cause(model, tp):  # `check_layout` refuses it
        return
    widths = _widths(engine, config.settings)
    blocks = f"{TrtllmOptions.of(engine).quant_algo} weights are split only in blocks of {widths.block}"
    if share := widths.cut(tp):
        working = [
            ways for ways in range(1, model.num_heads + 1) if not (uneven_split_cause(model, ways) or widths.cut(ways))
        ]
        yield split_problem(config, "parallel.tp", f"gives a rank {share}, and {blocks}", working)
    options = config.settings.backend.options or {}
    stated = {name: options[name] for name in (EXPERT_RANKS, EXPERT_TP) if name in options}
    for name, ways in stated.items():
        if type(ways) is not int or ways < 1 or tp % ways:
            yield option_problem(config, name, f"={ways}, which does not divide parallel.tp={tp}")
        elif name == EXPERT_TP and stated.get(EXPERT_RANKS, tp // ways) != tp // ways:
            yield option_problem(config, name, f"={ways}, but {EXPERT_RANKS} × {EXPERT_TP} must be parallel.tp={tp}")
        elif not widths.splits_experts(ways if name == EXPERT_TP else tp // ways):
            yield option_problem(config, name, f"={ways}, which cuts each expert inside a block: {blocks}")


def _widths(engine: EngineSpec, settings: Settings) -> _Widths:
    model, options = engine.model, TrtllmOptions.of(engine)
    scheme = options.quant_algo or ""
    if scheme.endswith("_AWQ"):
        block = _awq_group_size(engine, settings)
    elif scheme in _BLOCKS:
        block = _BLOCKS[scheme]
    else:
        return _Widths(1, {}, 0, 0)
    if options.outlined:  # its other widths are only estimates
        published, _ = _published_config(engine, settings)
        return _Widths(block, {}, *_expert_shape(published))
    dense = {"attention": model.num_heads * model.head_size}
    if not model.experts:
        return _Widths(block, dense | {"MLP": model.intermediate_size}, 0, 0)
    return _Widths(block, dense | {"MLP": model.experts.dense_size}, model.experts.count, model.intermediate_size)


def _expert_shape(config: Fields) -> tuple[int, int]:
    """Returns the number of experts and the width of each, or zeros for a dense model."""
    fields = Fields(config.get("text_config", dict[str, Any], config.raw), config.where)
    experts = max(fields.get(name, int, 0) for name in ("n_routed_experts", "num_local_experts", "num_experts"))
    if experts < 1:
        return 0, 0
    return experts, fields.size("moe_intermediate_size", fields.size("intermediate_size", 0))


def _awq_group_size(engine: EngineSpec, settings: Settings) -> int:
    scheme = declared_quantization(*_published_config(engine, settings))
    return scheme.fields.size("group_size", 128) if scheme else 128


def _published_config(engine: EngineSpec, settings: Settings) -> tuple[Fields, Folder | None]:
    """Returns config.json and its folder, or the preset's shape where that stands in for them."""
    if engine.checkpoint.weights == UNAVAILABLE_WEIGHTS or uses_preset_shape(settings):
        return Fields(dict(settings.model.shape or {}), "model.shape"), None
    folder = open_folder(str(settings.model.source), settings.model.revision)
    return Fields(folder.json("config.json"), f"config.json of {folder.name}"), folder
