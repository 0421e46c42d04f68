"""What the words before a program say: its container, its number of ranks and its environment."""

import re
from collections.abc import Mapping, Sequence

from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import flags, programs, wrappers
from pipeline.importing.shell import unknown
from pipeline.importing.steps import Fact, Step

_RANK_FLAGS = ("n", "np", "ntasks")
_HOST_FLAGS = re.compile(r"srun|--?(H|hosts?|hostfile|machinefile)(=.*)?")
_ENVIRONMENT = ("CUDA_", "NCCL_", "HF_", "HUGGING", "VLLM_", "TLLM_", "TRTLLM_", "OMP_")


def read_launcher(step: Step, before: Sequence[str]) -> None:
    names = [wrappers.base_name(word) for word in before]
    if any(name in wrappers.CONTAINERS for name in names):
        advice = "Run `pipeline` in it, or change the recipe's paths and port to this machine's."
        step.left_out.append(("its container", advice))
    at = max((at for at, name in enumerate(names) if name in wrappers.LAUNCHERS), default=None)
    if at is None:
        if "…" in names:
            ranks = Fact(None, "", step.name, step.place)
            why = unknown.why(before[names.index("…")])
        else:
            ranks = Fact(1, "with no mpirun -n", step.name, step.place)
    else:
        ranks, why = Fact(None, "", names[at], step.place), f"{names[at]} has no -n"
        end = next((end for end in range(at, len(names)) if names[end].startswith("python")), len(names))
        words = [re.sub(r"^(-[nN])(\d+)$", r"\1=\2", word) for word in before[at + 1 : end]]
        for flag in flags.split(words, ())[0]:
            if flag.name not in _RANK_FLAGS:
                advice = ADVICE_BY_OPTION.get(flag.name, "Hosts and Slurm are set under launch.")
                step.left_out.append((f"{names[at]} {flag.typed}", advice))
            elif re.fullmatch(r"\d{1,9}", text := "".join(flag.values)):
                ranks = Fact(int(text), f"{flag.typed} {text}", names[at], step.place)
            elif unknown.within(text):
                why = unknown.why(text)
    if step.program.is_a_rank or (step.program is programs.TRTLLM_SERVE and "trtllm-llmapi-launch" in names):
        step.facts[programs.RANKS] = ranks
        if ranks.value is None:
            step.unknown.append(f"The number of ranks of {step}: {why}.")
    elif at is not None and ranks.value:
        step.left_out.append((f"{ranks.program} {ranks.flag}", ADVICE_BY_OPTION["n"]))


def read_environment(step: Step, before: Sequence[str], outer: Mapping[str, str]) -> None:
    environment = wrappers.environment(before, outer)
    step.environment = [name for name in environment if name.startswith(_ENVIRONMENT)]
    on_one_host = not any(map(_HOST_FLAGS.fullmatch, before))
    if on_one_host and re.fullmatch(r"\d+(,\d+)*", devices := environment.get("CUDA_VISIBLE_DEVICES", "")):
        shown = f"under CUDA_VISIBLE_DEVICES={devices}"
        step.facts[programs.DEVICES] = Fact(len(devices.split(",")), shown, step.name, step.place)
