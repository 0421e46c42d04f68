"""Rules and problems that several backends share."""

from collections.abc import Mapping

from pipeline.config import Config
from pipeline.errors import Fix, Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.system.gpus import survey_gpus

TENSORRT_MIN_SM = 75  # the other GPU backends suggest backend=tensorrt for an older GPU than they support


def overflows_float16(model: ModelSpec) -> bool:
    """Returns whether the model's activations overflow float16, which gives empty or wrong text. The list is vLLM's."""
    return model.family in ("gemma2", "gemma3", "gemma3_text", "glm4")


def smallest_window(model: ModelSpec) -> int | None:
    """Returns the smallest sliding window of any layer, in tokens, or None if no layer has one."""
    return min((window for window in model.windows if window), default=None)


def cpu_notes(config: Config, engine: EngineSpec) -> list[str]:
    """Returns notes on the settings that mean less, or nothing, on a backend that has only a CPU."""
    notes = config.unused_setting_notes("on a CPU", "launch.devices", "hardware.count")
    if engine.quantization and engine.precision == "fp8":
        notes.append("A CPU rehearses FP8: it rounds as a GPU would, but holds the weights in float32.")
    dtype = engine.checkpoint.dtype
    if dtype != "float32":
        notes.append(f"On a CPU, weights are stored as {dtype} and computed in float32.")
    return notes


def knows_no_gpu(config: Config, device: Device) -> bool:
    """Returns whether a plan is for a GPU that is not here, not described, and not left to Slurm or a given engine."""
    settings = config.settings
    return device.is_gpu and not (settings.engine or device.memory or settings.launch.name == "slurm")


def add_release_problem(config: Config, findings: Findings, problem: Problem, *, is_stored: bool) -> None:
    """Adds a problem with what a release of an engine lacks: the installed one, or one that a stored list describes.

    A stored list only warns in a plan about another machine, whose release may have more.
    """
    if not is_stored:
        findings.add(problem)
        return

    problem = problem._replace(cause=f"{problem.cause}, by a stored list")
    settings = config.settings
    if settings.hardware.sm or settings.launch.name != "local":
        findings.doubts.append(problem)
        findings.notes.append(f"{problem.format_cause()}. The plan starts only if the installed release differs.")
    else:
        findings.add(problem)


def no_gpu_problem(backend_name: str, cpu_fix: Fix) -> Problem:
    """Returns the problem of planning for a GPU when this machine has none and `hardware` names none."""
    cause = f"needs a GPU, and this machine has none: {survey_gpus().why_none or 'see launch.devices'}"
    advice = "To plan or build for another machine, name its GPU, as in hardware=l4"
    return Problem(cause, [cpu_fix], advice, key="backend", value=backend_name)


def no_options_problem(backend_name: str) -> Problem:
    """Returns the problem of giving `backend.options` to a backend that takes none. It has advice, but no fix."""
    cause = f"is for trtllm, trtllm_torch and vllm; the {backend_name} backend has none"
    return Problem(cause, advice="Drop it", key="backend.options", subject="backend.options")


def option_problem(config: Config, name: str, cause: str, fixed_value: object = None, advice: str = "") -> Problem:
    """Returns a problem with the entry `name` of `backend.options`, whose fix sets it to `fixed_value`.

    A `fixed_value` of None drops the entry. The message is "backend.options has NAME" followed directly by `cause`,
    such as "=3, which is odd".
    """
    fix = {f"backend.options.{name}": fixed_value}
    return config.problem("backend.options", f"has {name}{cause}", fix, advice=advice)


def settings_by_option(*tables: Mapping[str, str]) -> dict[str, str]:
    """Returns the setting that decides each option, by inverting tables of {setting: "option option ..."}."""
    settings: dict[str, str] = {}
    for table in tables:
        for setting, options in table.items():
            settings |= dict.fromkeys(options.split(), setting)
    return settings


def derived_option_problem(config: Config, name: str, setting: str) -> Problem:
    """Returns the problem of an entry of `backend.options` that one of our settings decides.

    The fix drops the entry. If the entry is a limit or a degree of parallelism, the fix also moves it to the setting.
    """
    value = (config.settings.backend.options or {})[name]
    fix: dict[str, object] = {f"backend.options.{name}": None}
    if setting.startswith(("limits.", "parallel.")) and setting in config.values and type(value) is int:
        fix[setting] = value
    return config.problem("backend.options", f"has {name}, which the plan derives from {setting}", fix)


def uneven_heads_cause(model: ModelSpec, tp: int) -> str | None:
    """Returns why `tp` cannot split attention evenly, as in "does not divide ...", or None if it can.

    `tp` may be a multiple of the number of KV heads, which are then copied.
    """
    if model.num_heads % tp:
        return f"does not divide the model's {model.num_heads} attention heads"
    if model.num_kv_heads % tp and tp % model.num_kv_heads:
        return f"is neither a divisor nor a multiple of the model's {model.num_kv_heads} KV heads"
    return None


def uneven_split_cause(model: ModelSpec, tp: int) -> str | None:
    """Returns why `tp` cannot split attention and the MLP evenly, as in "does not divide ...", or None if it can."""
    cause = uneven_heads_cause(model, tp)
    if not cause and model.intermediate_size % tp:
        return f"does not divide the model's {model.intermediate_size:,} MLP channels"
    return cause


def even_tp_sizes(model: ModelSpec) -> list[int]:
    """Returns every `parallel.tp` that gives the ranks equal shares of the model."""
    return [tp for tp in range(1, model.num_heads + 1) if not uneven_split_cause(model, tp)]


def split_problem(config: Config, key: str, cause: str, valid_sizes: list[int]) -> Problem:
    """Returns a problem with `parallel.tp` or `parallel.pp` that lists the valid sizes, and suggests the next lower."""
    next_lower = max(size for size in valid_sizes if size < config.values[key])
    listed = ", ".join(map(str, valid_sizes))
    return config.problem(key, f"{cause}. The values that work are {listed}", {key: next_lower})
