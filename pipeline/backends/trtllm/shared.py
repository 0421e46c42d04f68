"""What TensorRT-LLM's two backends share."""

import platform
from collections.abc import Iterator, Mapping

from pipeline.backends import Backend
from pipeline.backends.trtllm.arguments import PENALTIES
from pipeline.backends.trtllm.memory import (
    POOL_SHARE,
    TOKEN_BUDGET,
    Options,
    forecast,
    kv_pool,
    least_token_budget,
    weight_bits,
)
from pipeline.backends.trtllm.toolchain import CUDA, DRIVER, LAST_WITH_ENGINES, OLDEST, PYTHON, too_old
from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.spec.step_profile import TENSORRT_LLM, StepProfile
from pipeline.spec.work import Generation
from pipeline.system.gpus import survey
from pipeline.system.host import installed
from pipeline.system.mpi import installed_mpi
from pipeline.text import format_bytes, pluralize

INSTALL = f"`pip install tensorrt_llm=={LAST_WITH_ENGINES}`"
_MOST_TOP_K = _MOST_BEAMS = 1024
_OLDEST_SM = 80
_EVENLY = ", and TensorRT-LLM splits only evenly"
# The engine flow's models of these neither send nor receive between stages.
_ONE_STAGE = ("baichuan", "chatglm", "glm", "gpt_neox", "phi3")
# In 1.2, Triton's backend cannot leave the prompt out of the penalties, and passes min_p to another parameter.
_NOT_THROUGH_TRITON = [f"generation.{name}" for name in (*PENALTIES, "min_p", "logit_bias")]
# The names under which TensorRT-LLM's tools take what the Plan owns, by the setting that owns it.
_OWNED = {
    "parallel.tp": "tp_size tensor_parallel_size",
    "parallel.pp": "pp_size pipeline_parallel_size",
    "parallel.tp and parallel.pp": "world_size cp_size context_parallel_size auto_parallel auto_parallel_world_size",
    "hardware.count": "gpus_per_node",
    "dtype": "dtype logits_dtype quant_config quant_algo use_weight_only weight_only_precision",
    "limits.max_batch_size": "max_batch_size",
    "limits.max_input_len": "max_input_len",
    "limits.max_seq_len": "max_seq_len max_decoder_seq_len max_output_len",
    "limits.max_beam_width": "max_beam_width",
    "limits": "build_config",
    "backend": "backend",
}


class TensorRtLlm(Backend):
    stepped = False
    paged = True
    gives_logprobs = follows_grammars = False
    oldest_sm = _OLDEST_SM
    fp8_cache_sm = 89
    forecast = staticmethod(forecast)
    kv_pool = staticmethod(kv_pool)

    def step_profile(self, engine: EngineSpec) -> StepProfile:
        return TENSORRT_LLM

    def held_precision(self, engine: EngineSpec) -> str:
        if not (scheme := Options.of(engine).quant_algo):
            return super().held_precision(engine)
        return f"{'fp' if 'FP' in scheme else 'int'}{weight_bits(scheme):.0f}"

    def check(self, config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
        if device.sm and device.sm < _OLDEST_SM:
            cause = f"needs sm{_OLDEST_SM} or later, and the GPU is {device.target}"
            fixes: list[Fix] = [{"backend": "tensorrt"}] * (device.sm >= 75)
            findings.add(Problem(cause, fixes, "Use a newer GPU", "backend", self.name, _OLDEST_SM))
        beams, length = engine.limits.max_beam_width, engine.limits.max_seq_len
        if beams > 1 and (window := min(filter(None, engine.model.windows), default=length)) < length:
            cause = (
                f"exceeds the model's sliding window of {window:,} tokens, and TensorRT-LLM cannot slide it with {{}}"
            )
            key, other = "limits.max_seq_len", ("limits.max_beam_width", beams)
            fixes = [{key: window}, {"generation.num_beams": 1, "limits.max_beam_width": 1}]
            findings.add(Problem(cause, fixes, "", key, length, window, other=other))
        if self.triton and config.settings.serve.name == "triton":
            for key in config.changed(*_NOT_THROUGH_TRITON):
                cause = f"is not supported by Triton's {self.triton.name} backend"
                findings.add(config.problem(key, cause, {"serve": "openai"}, advice="Drop it"))
            findings.add(*triton_beam_problems(config.settings.generation))
        findings.add(*_budget_problems(config, engine))
        if config.settings.limits.kv_cache_tokens == "auto":
            self._note_pool(engine, device, findings)

    def check_layout(self, config: Config, model: ModelSpec, findings: Findings) -> None:
        layout = config.settings.parallel.layout
        if cause := uneven(model, layout.tp):
            working = [tp for tp in range(1, model.num_heads + 1) if not uneven(model, tp)]
            findings.add(unsplittable(config, "parallel.tp", cause + _EVENLY, working))
        if layout.pp > 1 and self.builds and model.family in _ONE_STAGE:
            cause = f"cannot be used: TensorRT-LLM's {model.family} has no pipeline parallelism"
            findings.add(config.problem("parallel.pp", cause, {"parallel.pp": 1}, limit=1))
        elif layout.pp > (layers := model.num_layers):
            cause = f"exceeds the model's {layers} layers"
            findings.add(config.problem("parallel.pp", cause, {"parallel.pp": layers}, limit=layers))
        elif self.builds and layers % layout.pp:  # the LLM API gives the first stages a layer more, as we do
            working = [pp for pp in range(1, layers + 1) if layers % pp == 0]
            cause = f"does not divide the model's {layers} layers{_EVENLY}"
            findings.add(unsplittable(config, "parallel.pp", cause, working))

    def generation_problems(self, generation: Generation, max_beam_width: int) -> Iterator[Problem]:
        """What TensorRT-LLM would change without failing, or cannot do."""
        beams, over = generation.num_beams, f"exceeds TensorRT-LLM's {_MOST_TOP_K:,}"
        if generation.temperature and (top_k := generation.top_k) > _MOST_TOP_K:
            key = "generation.top_k"
            yield Problem(over, [{key: _MOST_TOP_K}, {key: 0}], "", key, top_k, _MOST_TOP_K)
        if max_beam_width > _MOST_BEAMS:
            key = "limits.max_beam_width"
            fix = {key: _MOST_BEAMS, "generation.num_beams": min(beams, _MOST_BEAMS)}
            yield Problem(over, [fix], "", key, max_beam_width, _MOST_BEAMS)
        if beams > 1 and generation.length_penalty < 0:
            key = "generation.length_penalty"
            yield Problem("is negative, which TensorRT-LLM rejects", [{key: 0}], "", key, generation.length_penalty, 0)
        if beams > 1 and generation.stop:
            cause = "cannot be combined with {}: TensorRT-LLM's beam search sees tokens, not text"
            key, other = "generation.stop", "generation.num_beams"
            yield Problem(cause, [{key: []}, {other: 1}], "", key, generation.stop, other=(other, beams))

    def _note_pool(self, engine: EngineSpec, device: Device, findings: Findings) -> None:
        """The forecast is for one request. This says how many the rest of the GPU holds."""
        if not (there := device.memory):
            return
        batch, ranks = engine.limits.max_batch_size, [rank.memory for rank in self.ranks(engine, device)]
        room = min(1 + int((there - rank.total) * POOL_SHARE // rank.kv_cache) for rank in ranks)
        if (held := min(room, batch)) > 0 and batch > 1:
            pool, tokens = held * max(rank.kv_cache for rank in ranks), held * kv_pool(engine).least
            some = f"{held:,} of the batch's {batch:,} at full length; the rest wait"
            findings.notes.append(
                f"The KV cache is paged, and is forecast for one request. It will take up to {format_bytes(pool)} a rank: "
                f"{pluralize(tokens, 'token')}, enough for {some if held < batch else 'a full batch'}."
            )


def triton_beam_problems(generation: Generation) -> Iterator[Problem]:
    """In 1.2, Triton's backend passes length_penalty to another parameter, and so searches without one."""
    if generation.num_beams > 1 and generation.length_penalty:
        key, cause = "generation.length_penalty", "would be ignored by the beam search of Triton's tensorrtllm backend"
        yield Problem(cause, [{key: 0}, {"serve": "openai"}], "", key, generation.length_penalty)


def _budget_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    least = least_token_budget(engine)
    for name, asked in (config.settings.backend.options or {}).items():
        if flag_name(name) == TOKEN_BUDGET and not (type(asked) is int and asked >= least):
            cause = f"={asked}, but a step must hold {least:,} tokens: the longest prompt beside a full batch"
            yield option_problem(config, name, cause, least)


def flag_name(option: str) -> str:
    """Returns `gemm_plugin` for `--gemm-plugin`."""
    return option.lstrip("-").replace("-", "_")


def owners(more: Mapping[str, str]) -> dict[str, str]:
    """By option, the setting that owns it."""
    return {name: owner for table in (_OWNED, more) for owner, names in table.items() for name in names.split()}


def option_problem(config: Config, name: str, cause: str, mended: object = None, advice: str = "") -> Problem:
    """With one of `backend.options`. Null drops it."""
    return config.problem("backend.options", f"has {name}{cause}", {f"backend.options.{name}": mended}, advice=advice)


def restated(config: Config, name: str, owner: str) -> Problem:
    value = (config.settings.backend.options or {})[name]
    movable = owner.startswith(("limits.", "parallel.")) and owner in config.values and type(value) is int
    fix = {f"backend.options.{name}": None} | ({owner: value} if movable else {})
    return config.problem("backend.options", f"has {name}, which the Plan derives from {owner}", fix)


def uneven(model: ModelSpec, tp: int) -> str | None:
    if model.num_heads % tp:
        return f"does not divide the model's {model.num_heads} attention heads"
    if model.num_kv_heads % tp and tp % model.num_kv_heads:
        return f"is neither a divisor nor a multiple of the model's {model.num_kv_heads} KV heads"
    return (
        f"does not divide the model's {model.intermediate_size:,} MLP channels"
        if model.intermediate_size % tp
        else None
    )


def unsplittable(config: Config, key: str, cause: str, working: list[int]) -> Problem:
    below = max(ways for ways in working if ways < config.values[key])
    return config.problem(key, f"{cause}. The values that work are {', '.join(map(str, working))}", {key: below})


def missing_runtime() -> list[Problem]:
    version, here, python = installed("tensorrt_llm"), survey(), platform.python_version()
    problems = missing_mpi()
    if not version or too_old(version):
        cause = f"TensorRT-LLM {OLDEST} or {LAST_WITH_ENGINES} is needed, and {version or 'none'} is installed"
        advice = (
            f"Install libopenmpi-dev, the CUDA Toolkit 13.1 with CUDA_HOME set, and torch 2.9.1 for CUDA 13.0. Then "
            f"run {INSTALL} under Python {PYTHON} (this is {python}), in an environment without this package's "
            "tensorrt and mpi extras. `pipeline export` needs none of it"
        )
        problems.insert(0, Problem(cause, (), advice))
    if here.gpus and here.cuda[0] < CUDA:
        cause = f"TensorRT-LLM needs CUDA {CUDA}, and driver {here.driver} runs up to {here.cuda[0]}.{here.cuda[1]}"
        problems.append(Problem(cause, (), f"Install driver {DRIVER} or later"))
    return problems


def missing_mpi() -> list[Problem]:
    """Even one rank loads MPI twice, through mpi4py and through TensorRT-LLM's own library."""
    install = "Install Open MPI (openmpi-bin on Debian)"
    if (mpi := installed_mpi()) is None:
        return [Problem("TensorRT-LLM needs Open MPI, even for one rank", (), install)]
    if mpi.is_open_mpi:
        return []
    cause = f"TensorRT-LLM is linked against Open MPI, but mpi4py loads {mpi.vendor}, so each rank would be alone"
    return [Problem(cause, (), f"{install}; then `pip uninstall mpich`, or set MPI4PY_LIBMPI=libmpi.so.40")]
