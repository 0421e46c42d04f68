"""The splits that vLLM can load: equal shares for every rank, in whole blocks of quantized weights."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET

from pipeline.backends.rules import split_problem, uneven_heads_cause
from pipeline.backends.vllm.architectures import add_problem_of, architecture_names, known_release
from pipeline.backends.vllm.options import LIBRARY, VllmOptions
from pipeline.backends.vllm.published_config import PublishedConfig, published_config
from pipeline.backends.vllm.schemes import block_size
from pipeline.config import Config
from pipeline.errors import Problem
from pipeline.models.families import FAMILIES
from pipeline.models.sizes import has_experts
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings

_VOCAB_PADDING = 64
_MIN_EXPERT_BLOCK = 32  # vLLM repeats an expert's scales over smaller blocks, down to this size
_OTHER_HEADS = {
    "linear_num_key_heads": "key heads of linear attention",
    "linear_num_value_heads": "value heads of linear attention",
    "mamba_num_heads": "Mamba heads",
}
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


class _Width(NamedTuple):
    """A size that tensor parallelism divides."""

    size: int
    unit: str
    block: int = 1  # a rank's share must be a multiple of this


def layout_problems(config: Config, model: ModelSpec) -> Iterator[Problem]:
    """Yields a problem if `parallel.tp` does not divide the model, and one if `parallel.pp` exceeds its layers."""
    layout = config.settings.parallel.layout
    if layout.pp > model.num_layers:
        cause = f"exceeds the model's {model.num_layers} layers"
        yield config.problem("parallel.pp", cause, {"parallel.pp": model.num_layers}, limit=model.num_layers)
    if layout.tp == 1:
        return

    widths = list(_widths(model, published_config(config), splits_experts=not config.settings.parallel.has_ep))

    def why_uneven(tp: int) -> str | None:
        return uneven_heads_cause(model, tp) or _uneven_width_cause(widths, tp)

    uneven_cause = why_uneven(layout.tp)
    if uneven_cause:
        valid_sizes = [1, *(tp for tp in range(2, model.num_heads + 1) if not why_uneven(tp))]
        yield split_problem(config, "parallel.tp", f"{uneven_cause}, as {LIBRARY} needs", valid_sizes)


def _uneven_width_cause(widths: list[_Width], tp: int) -> str | None:
    """Returns the first width that `tp` does not divide into whole blocks, as in "does not divide ...", or None."""
    for width in widths:
        if width.size % (tp * width.block):
            blocks = f" into whole quantized blocks of {width.block}" if width.block > 1 else ""
            return f"does not divide the model's {width.size:,} {width.unit}{blocks}"
    return None


def _widths(model: ModelSpec, published: PublishedConfig, *, splits_experts: bool) -> Iterator[_Width]:
    """Yields the sizes, other than attention's heads, that each rank takes an equal share of.

    An outlined model's are read from its config, since the sizes in its spec are estimates.
    """
    block = block_size(published.scheme) if published.scheme else 1
    if model.family not in FAMILIES or model.sizes is not UNSET:
        is_moe = any(published.size(name) for name in _EXPERT_COUNTS)
        mlp_size = 0 if is_moe else published.size("intermediate_size")
        expert_size = published.size("moe_intermediate_size")
    else:
        yield _Width(model.num_heads * model.head_size, "attention channels", block)
        mlp_size = model.experts.dense_size if model.experts else model.intermediate_size
        expert_size = model.intermediate_size if model.experts else 0

    yield _Width(mlp_size, "MLP channels", block)
    if splits_experts:
        yield _Width(expert_size, "channels of each expert", min(block, _MIN_EXPERT_BLOCK))
    for name, unit in _OTHER_HEADS.items():
        yield _Width(published.size(name), unit)
    yield _Width(model.vocab_size + -model.vocab_size % _VOCAB_PADDING, "rows of embeddings")


def check_pp_support(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds a finding if vLLM cannot split the model's architecture by layers."""
    if engine.parallel.pp == 1:
        return
    release = known_release(config.settings)
    name = architecture_names(engine.model.family, VllmOptions.of(engine).outlined)[0]
    if name in release.without_pp:
        cause = f"cannot be used: {LIBRARY} {release.version} has no pipeline parallelism for {name}"
        add_problem_of(release, config, findings, config.problem("parallel.pp", cause, {"parallel.pp": 1}))


def cpu_mixture_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem if a CPU build would divide the model's experts over replicas, or with `parallel.ep`.

    vLLM accepts both. But it lacks the collectives between replicas, and its kernels ignore which experts a rank holds.
    """
    parallel = config.settings.parallel
    if not has_experts(engine.model):
        return
    if parallel.replicas > 1:
        cause = f"cannot be used: {LIBRARY} on a CPU runs only one replica of a mixture of experts"
        fix: dict[str, object] = {"parallel.dp": 1}
        if parallel.has_ep:
            fix["parallel.ep"] = False
        yield config.problem("parallel.dp", cause, fix, advice="Use GPUs", limit=1)
    elif engine.parallel.ep > 1:
        cause = f"cannot be used: {LIBRARY} on a CPU has no kernels for expert parallelism"
        yield config.problem("parallel.ep", cause, {"parallel.ep": False}, advice="Use GPUs")
