"""The rules of `backend=vllm`: the models, weights and options that it loads, and what it needs of a machine."""

from collections.abc import Iterator

from pipeline.backends import default_backend
from pipeline.backends.rules import knows_no_gpu, no_gpu_problem, option_problem
from pipeline.backends.vllm.architectures import (
    add_problem_of,
    check_architecture,
    check_published_files,
    generates_with,
    known_release,
)
from pipeline.backends.vllm.builder_rules import needs_half_dtype
from pipeline.backends.vllm.installation import Installation, find_installation, why_broken
from pipeline.backends.vllm.layouts import check_pp_support, cpu_mixture_problems
from pipeline.backends.vllm.option_values import check_option_values
from pipeline.backends.vllm.options import LIBRARY, flag_name
from pipeline.backends.vllm.published_config import published_config
from pipeline.backends.vllm.reserved_flags import SHORT_FLAGS, option_problems, reserved_flag
from pipeline.backends.vllm.schemes import check_scheme, loads_scheme, scheme_dtypes
from pipeline.config import Config
from pipeline.errors import Fix, Problem, closest_match, join_sentences
from pipeline.models.resolve import Model
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype
from pipeline.spec.hardware import CPU, Device, Target
from pipeline.spec.plan import Findings
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import cpu_features

MIN_SM = 75
FP8_KV_CACHE_MIN_SM = 80
_CPU_HEAD_SIZES = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_CPU_FP8_HEAD_MULTIPLE = 32
_SPARSE_ATTENTION_MIN_SM = 90
_COMMAND_KEY = "backend.command"
_INSTALL_FOR_GPU = "Run `pip install vllm` in an environment of its own, and set backend.command to its bin/vllm"
_INSTALL_FOR_CPU = (
    "Install vLLM's CPU wheel, from github.com/vllm-project/vllm/releases, in an environment of its own, "
    "and set backend.command to its bin/vllm"
)


def loads_model(release: Installation, model: Model) -> bool:
    """Returns whether the release generates text with the model as it was published, on some device."""
    if model.scheme and not loads_scheme(release, model.scheme):
        return False
    return generates_with(release, model.spec.family, model.outlined)


def compute_dtypes(config: Config, model: Model, device: Device) -> tuple[Dtype, ...]:
    """Returns the dtypes that vLLM has kernels for with this model, beginning with the one to fall back on."""
    dtypes: tuple[Dtype, ...] = ("float32", "bfloat16", "float16")
    if model.scheme and not model.scheme.has_float_weights:
        dtypes = scheme_dtypes(model.scheme)
    elif needs_half_dtype(config.settings.dtype.weights, device):
        dtypes = ("bfloat16", "float16")
    if model.outlined and published_config(config).size("linear_num_value_heads"):  # Gated DeltaNet, as in Qwen3.5
        return tuple(dtype for dtype in dtypes if dtype != "float32") if device.is_gpu else ("bfloat16",)
    return dtypes


def check_plan(config: Config, engine: EngineSpec, device: Device, findings: Findings) -> None:
    """Adds the problems, obstacles and notes for the model, its weights, the options and the machine."""
    with findings.gather():  # nothing else matters about a model that does not generate
        check_architecture(config, engine, findings)
        check_published_files(config, engine, findings)
        check_scheme(config, device, findings)
        check_pp_support(config, engine, findings)
    findings.add(*option_problems(config))
    _check_flags_exist(config, findings)
    check_option_values(config, engine, findings)

    if not device.is_gpu:
        _check_cpu(config, engine, findings)
        findings.add(*cpu_mixture_problems(config, engine))
    elif engine.folder:  # building the folder needs no GPU
        findings.add_obstacles("run", *_gpu_problems(config, engine, device))
    else:
        findings.add(*_gpu_problems(config, engine, device))
    if device.sm and device.sm < _SPARSE_ATTENTION_MIN_SM and published_config(config).size("index_topk"):
        findings.notes.append(
            f"This may not start on {device.target}: the model has sparse attention, "
            f"for which {LIBRARY} 0.32 has kernels only from sm{_SPARSE_ATTENTION_MIN_SM}."
        )
    if config.settings.launch.name == "local":
        findings.add_obstacles("run", *_program_problems(config, device))


def _check_flags_exist(config: Config, findings: Findings) -> None:
    """Adds a finding for each entry of `backend.options` that is no flag of `vllm serve`, nor the start of one."""
    release = known_release(config.settings)
    if not release.flags:
        return
    for option, value in (config.settings.backend.options or {}).items():
        name = flag_name(option).partition(".")[0]
        is_judged_elsewhere = name in SHORT_FLAGS or reserved_flag(option)
        if value is None or is_judged_elsewhere or any(flag.startswith(name) for flag in release.flags):
            continue
        cause = f", which is not a flag of {LIBRARY} {release.version}"
        match = closest_match(name, sorted(release.flags))
        if match:
            cause += f" (the nearest is {match.replace('-', '_')})"
        add_problem_of(release, config, findings, option_problem(config, option, cause))


def _gpu_problems(config: Config, engine: EngineSpec, device: Device) -> Iterator[Problem]:
    """Yields a problem if there is no GPU to plan for, or if it is too old for vLLM or for the model's KV cache."""
    on_cpu = {"backend": default_backend(on_gpu=False).name, "hardware": CPU}
    if knows_no_gpu(config, device):
        yield no_gpu_problem(engine.backend, on_cpu)
    elif device.target and device.target.sm < MIN_SM:
        yield old_gpu_problem(device.target)._replace(fixes=[on_cpu])
    elif device.sm and device.sm < FP8_KV_CACHE_MIN_SM and _model_asks_for_fp8_cache(config, engine):
        min_sm = FP8_KV_CACHE_MIN_SM
        cause = f"asks for an FP8 KV cache, which needs sm{min_sm} or later, and the GPU is {device.target}"
        yield config.problem("model.source", cause, advice="Use a newer GPU", limit=min_sm)


def old_gpu_problem(gpu: Target) -> Problem:
    """Returns the problem of a GPU that vLLM's wheels have no kernels for."""
    cause = f"needs sm{MIN_SM} or later, and the GPU is {gpu}"
    return Problem(cause, advice="Use a newer GPU", key="backend", value="vllm", limit=MIN_SM)


def _model_asks_for_fp8_cache(config: Config, engine: EngineSpec) -> bool:
    return engine.kv_cache == "fp8" and config.settings.dtype.kv_cache == "auto"


def _check_cpu(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds findings on what the CPU build has no kernels for, and notes on settings that only a GPU reads."""
    findings.notes += config.unused_setting_notes("on a CPU", "launch.devices", "hardware.count", "backend.cuda_graphs")
    gpus = survey_gpus().gpus
    if gpus and config.settings.hardware.name != CPU:
        findings.notes.append(f"Running on the CPU, not on the {gpus[0].name}: this {LIBRARY} is a CPU build.")

    head_size = engine.model.head_size
    has_latent_cache = published_config(config).size("kv_lora_rank")  # its kernels have other sizes
    is_known = not (has_latent_cache or engine.model.has_guessed_sizes)
    if is_known and head_size not in _CPU_HEAD_SIZES:
        listed = ", ".join(map(str, _CPU_HEAD_SIZES))
        cause = f"has heads of size {head_size}, and {LIBRARY} on a CPU has kernels only for {listed}"
        fix = {"backend": default_backend(on_gpu=False).name}
        problem = config.problem("model.source", cause, fix, advice="Use a GPU")
        if engine.folder:  # the folder that is built here also suits a GPU
            findings.add_obstacles("run", problem)
        else:
            findings.add(problem)

    if engine.kv_cache != "fp8":
        return
    fixes: list[Fix] = [] if _model_asks_for_fp8_cache(config, engine) else [{"dtype.kv_cache": "auto"}]
    lead_in = f"gives an FP8 KV cache, for which {LIBRARY} on a CPU needs"
    if has_latent_cache or head_size % _CPU_FP8_HEAD_MULTIPLE:
        cause = f"{lead_in} ordinary heads, of a size that is a multiple of {_CPU_FP8_HEAD_MULTIPLE}"
        findings.add(config.problem("dtype.kv_cache", cause, *fixes, advice="Use a GPU"))
    elif "avx512f" not in cpu_features():
        cause = f"{lead_in} AVX-512, and this processor lacks that"
        findings.add_obstacles("run", config.problem("dtype.kv_cache", cause, *fixes, advice="Use a GPU"))


def _program_problems(config: Config, device: Device) -> Iterator[Problem]:
    """Yields what is wrong with this machine's vLLM, and says why it is needed if the user did not choose it."""
    problem = program_problem(config.settings.backend.command, on_gpu=device.is_gpu)
    if not problem:
        return
    if config.settings.backend.name == "auto":
        reason = f"Our own decoder lacks this model, so backend=auto takes {LIBRARY}"
        problem = problem._replace(cause=join_sentences(problem.cause, reason))
    yield problem


def program_problem(command: str, *, on_gpu: bool) -> Problem | None:
    """Returns a problem if the program is missing, is broken or is built for the other type of device, or else None."""
    installation = find_installation(command)
    if installation and installation.is_cpu_build != on_gpu:
        return None

    failure = why_broken(command)
    if installation:
        build = "a CPU" if installation.is_cpu_build else "a GPU"
        cause = f"is {LIBRARY} {installation.version}, which is built to compute only on {build}"
    elif failure:
        cause = f"is not a working {LIBRARY}: it {failure.removesuffix('.')}"
    else:
        cause = "is not a program on this machine"
    return Problem(cause, advice=_INSTALL_FOR_GPU if on_gpu else _INSTALL_FOR_CPU, key=_COMMAND_KEY, value=command)
