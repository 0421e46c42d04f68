"""Reads the words before a program, which give its container, its number of ranks and its environment."""

import re
from collections.abc import Sequence

from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import programs, wrappers
from pipeline.importing.flags import parse_arguments
from pipeline.importing.shell import unknown
from pipeline.importing.steps import FlagValue, ScriptStep

_RANK_COUNT_FLAGS = ("n", "np", "ntasks")
_MULTI_HOST_WORD = re.compile(r"srun|--?(H|hosts?|hostfile|machinefile)(=.*)?")
_RELEVANT_VARIABLE_PREFIXES = ("CUDA_", "NCCL_", "HF_", "HUGGING", "VLLM_", "TLLM_", "TRTLLM_", "OMP_")


def read_launcher(step: ScriptStep, wrapper_words: Sequence[str]) -> None:
    """Records in the step how many ranks are started, and which container and launcher options the recipe lacks.

    The count is kept only for a program that runs as a rank. For any other, the launcher's -n is left out too.
    """
    names = [wrappers.base_name(word) for word in wrapper_words]
    if any(name in wrappers.CONTAINER_TOOLS for name in names):
        advice = "Run `pipeline` in the container, or change the recipe's paths and port to this machine's."
        step.leave_out("its container", advice)

    launcher_positions = [position for position, name in enumerate(names) if name in wrappers.LAUNCHERS]
    if launcher_positions:
        ranks, why_unknown = _read_launcher_flags(step, wrapper_words[launcher_positions[-1] :])
    elif "…" in names:  # an unknown word may be a launcher
        ranks = FlagValue(value=None, shown="", program=step.name, place=step.place)
        why_unknown = unknown.reason(wrapper_words[names.index("…")])
    else:
        ranks = FlagValue(value=1, shown="with no mpirun -n", program=step.name, place=step.place)
        why_unknown = ""

    serves_as_rank = step.program is programs.TRTLLM_SERVE and "trtllm-llmapi-launch" in names
    if step.program.runs_as_rank or serves_as_rank:
        step.given[programs.STARTED_RANKS] = ranks
        if ranks.value is None:
            step.unknown.append(f"The number of ranks of {step}: {why_unknown}.")
    elif launcher_positions and ranks.value:
        step.leave_out(f"{ranks.program} {ranks.shown}", ADVICE_BY_OPTION["n"])


def _read_launcher_flags(step: ScriptStep, words: Sequence[str]) -> tuple[FlagValue, str]:
    """Returns the rank count in a launcher's command, and the reason to give if that count is unknown.

    Records the launcher's other flags in the step as left out.
    """
    launcher = wrappers.base_name(words[0])
    arguments = []
    for word in words[1:]:
        if wrappers.base_name(word).startswith("python"):  # any later flags are Python's
            break
        arguments.append(re.sub(r"^(-[nN])(\d+)$", r"\1=\2", word))  # -n2 means -n=2

    ranks = FlagValue(value=None, shown="", program=launcher, place=step.place)
    why_unknown = f"{launcher} has no -n"
    flags, _ = parse_arguments(arguments, known_names=())
    for flag in flags:
        text = "".join(flag.values)
        if flag.name not in _RANK_COUNT_FLAGS:
            advice = ADVICE_BY_OPTION.get(flag.name, "Hosts and Slurm are set under launch.")
            step.leave_out(f"{launcher} {flag.spelling}", advice)
        elif re.fullmatch(r"\d{1,9}", text):
            ranks = FlagValue(int(text), f"{flag.spelling} {text}", launcher, step.place)
        elif unknown.is_in(text):
            why_unknown = unknown.reason(text)
    return ranks, why_unknown


def read_environment(step: ScriptStep, wrapper_words: Sequence[str]) -> None:
    """Records the names of the variables that affect the step's program, and how many GPUs the program can see.

    The GPUs are counted only if CUDA_VISIBLE_DEVICES lists their numbers and the ranks are on one host.
    """
    environment = wrappers.environment(wrapper_words, step.command.environment)
    step.environment = [name for name in environment if name.startswith(_RELEVANT_VARIABLE_PREFIXES)]

    devices = environment.get("CUDA_VISIBLE_DEVICES", "")
    may_span_hosts = any(_MULTI_HOST_WORD.fullmatch(word) for word in wrapper_words)
    if re.fullmatch(r"\d+(,\d+)*", devices) and not may_span_hosts:
        shown = f"under CUDA_VISIBLE_DEVICES={devices}"
        step.given[programs.VISIBLE_GPUS] = FlagValue(len(devices.split(",")), shown, step.name, step.place)
