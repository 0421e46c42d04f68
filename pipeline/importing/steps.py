"""From a command's words to what it states."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.keys import KEYS, checked, meant_key
from pipeline.config.schema import PATH_KEYS, TEXT_KEYS
from pipeline.config.synonyms import INSTEAD
from pipeline.errors import Refused
from pipeline.importing import flags, programs, wrappers
from pipeline.importing.flags import Flag
from pipeline.importing.programs import Program
from pipeline.importing.shell import unknown
from pipeline.importing.shell.walk import Command
from pipeline.redaction import masked
from pipeline.text import shortened

_COUNTS = (programs.WORLD_SIZE, programs.RANKS, programs.ANSWER_LIMIT, programs.TOKEN_BUDGET, programs.PROMPT_CUT)
_FOLDERS = (programs.READS, programs.WRITES)
_RANK_FLAGS = ("n", "np", "ntasks")
_MORE_FLAGS = ("config", "build_config", "extra_llm_api_options")
_HOST_FLAGS = re.compile(r"srun|--?(H|hosts?|hostfile|machinefile)(=.*)?")
_ENVIRONMENT = ("CUDA_", "NCCL_", "HF_", "HUGGING", "VLLM_", "TLLM_", "TRTLLM_", "OMP_")
# What upstream takes for a flag that is given no value.
_BARE = {"weight_only_precision": "int8", "use_gemm_plugin": "float16", "use_gpt_attention_plugin": "float16"}


@dataclass(frozen=True)
class Fact:
    value: Any  # None where it cannot be known
    flag: str  # with its value, as it is shown
    program: str
    place: str
    text: str = ""  # as the program gets it

    def __str__(self) -> str:
        return f"{self.program} {self.flag} ({self.place})"


@dataclass(eq=False)
class Step:
    program: Program
    name: str
    place: str
    facts: dict[str, Fact] = field(default_factory=dict)  # by setting, or by one of the meanings in `programs`
    defaults: dict[str, Fact] = field(default_factory=dict)
    source: "Step | None" = None  # what made the checkpoint or engine that it reads
    left_out: list[tuple[str, str]] = field(default_factory=list)  # a flag, and why or what to do
    unknown: list[str] = field(default_factory=list)
    environment: list[str] = field(default_factory=list)  # the names of the variables that bear on it

    def __str__(self) -> str:
        return f"{self.name} ({self.place})"

    @property
    def lineage(self) -> "list[Step]":
        """From the first step to this one."""
        return [*(self.source.lineage if self.source else ()), self]

    def known(self, key: str) -> Fact | None:
        """What it says or leaves to a default, if that can be known."""
        fact = self.facts.get(key) or self.defaults.get(key)
        return fact if fact and fact.value is not None else None

    def inherited(self, key: str) -> Fact | None:
        """The same for what it makes: the first step that has a say decides."""
        return next((step.known(key) for step in self.lineage if key in step.facts | step.defaults), None)


def read_step(command: Command) -> Step | None:
    if not (found := _find_program(command.words)):
        return None
    program, name, before, after = found
    step = Step(program, name, command.place)
    known = {*program.flags.split(), *program.own}
    given, operands = flags.split(after, known)
    if program is programs.FILL_TEMPLATE:
        given, operands = _substitutions(after[-1] if after else ""), []
    if program.common_name and not any(flag.name in known for flag in given):
        return None
    for role in [role for role in program.operands if role not in [flag.name for flag in given]][: len(operands)]:
        given.append(Flag("", role, [operands.pop(0)]))
    for flag in given:
        if flag.name in known:
            _read_flag(step, flag)
        elif flag.name in _MORE_FLAGS:
            step.unknown.append(f"{step} takes more settings from {flag.typed}, whose file is not read.")
        else:
            near = meant_key(flag.name)
            step.left_out.append((flag.typed, INSTEAD.get(flag.name, f"The nearest setting is {near}." * bool(near))))

    hidden = [word for word in operands if unknown.within(word)]
    step.unknown += [f"{step} may have more flags: {unknown.why(word)}." for word in hidden]
    if stray := len(operands) - len(hidden):  # not shown, since one may be a key
        step.left_out.append((f"{stray} more {'word' if stray == 1 else 'words'}", "No flag of its own takes that."))
    if not hidden and not any(flag.name in _MORE_FLAGS for flag in given):
        for key, (typed, value) in program.defaults.items():
            step.defaults[key] = Fact(value, f"{typed} {value} by default", name, step.place)
    _read_launcher(step, before)
    _read_environment(step, before, command.environment)
    _imply_layout(step)
    return step


def _find_program(words: Sequence[str]) -> tuple[Program, str, Sequence[str], Sequence[str]] | None:
    """With its name, and the words before and after it."""
    for at in wrappers.candidates(words):
        start = [re.sub(r"[:@].*", "", wrappers.name_of(words[at])), *words[at + 1 : at + 3]]  # less an image's tag
        for program in programs.PROGRAMS:
            for name in program.names:
                if start[: len(parts := name.split())] == parts:
                    return program, name, words[:at], words[at + len(parts) :]
    return None


def _substitutions(text: str) -> list[Flag]:
    pairs = re.findall(rf"(?:^|,)(\w+):((?:{unknown.PATTERN}|\\.|[^,])*)", text)
    return [Flag(f"{key}:", key, [re.sub(r"\\(.)", r"\1", value)]) for key, value in pairs]


def _read_flag(step: Step, flag: Flag) -> None:
    key = step.program.own.get(flag.name) or meant_key(flag.name)
    assert key, f"{flag.name} is missing from config.synonyms"
    bare = "true" if flags.is_switch(flag.name) else _BARE.get(flag.name)
    values = flag.values or ([bare] if bare else [])
    if not values:
        step.left_out.append((flag.typed, "It has no value."))
        return
    if key == "dtype":
        key = "dtype.compute" if flag.name == "dtype" else "dtype.weights"
    if key != "generation.stop" and values[1:]:
        step.left_out.append((f"all but the first value of {flag.typed}", f"{key} takes one."))
        values = values[:1]

    text, value, shown = values[0], None, flag.typed or flag.name.upper()
    if unknown.within(whole := "".join(values)):
        if key not in _FOLDERS:  # which the cache replaces
            step.unknown.append(f"{step.name} {shown} ({step.place}): {unknown.why(whole)}.")
    elif masked(whole) != whole:
        step.left_out.append((shown, "Its value holds a token or a password."))
    else:
        if flag.values:
            shown = f"{flag.typed}{' ' * flag.typed.startswith('-')}{shortened(text, 60)}"
        try:
            value = _typed(key, values)
        except ValueError as error:
            step.left_out.append((shown, str(error)))
    step.facts[key] = Fact(value, shown, step.name, step.place, text)


def _typed(key: str, values: Sequence[str]) -> Any:
    """A ValueError says why it cannot be a setting."""
    text = flags.our_value("dtype" if key.startswith("dtype.") else key, values[0])
    if key in _COUNTS:
        if not re.fullmatch(r"[1-9]\d{0,17}", text):
            raise ValueError("That is not a whole number above 0.")
        return int(text)
    if key == programs.KV_SHARE:
        if not re.fullmatch(r"0?\.\d+", text):
            raise ValueError("That is not a share between 0 and 1.")
        return float(text)
    if key.startswith("backend.options."):
        if not re.fullmatch(r"\w{1,40}", text, re.ASCII):
            raise ValueError("That is none of its values.")
        return int(text) if text.isdigit() else {"true": True, "false": False}.get(text, text)
    if key not in KEYS:
        return text
    if key == "generation.top_p" and re.fullmatch(r"0(\.0*)?", text):  # upstream's word for no limit
        return 0.0
    if key == "dtype.weights" and text not in ("int8", "int4", "fp8"):
        if text == "full_prec":
            return "auto"
        raise ValueError(
            "Only int8, int4 and fp8 are made here. A model that is published in AWQ or GPTQ runs as it is."
        )
    if key not in TEXT_KEYS | PATH_KEYS:
        if "${" in text:
            raise ValueError(f"That is no value of {key}.")
        text = re.sub(r"^(\d+)\.$", r"\1", re.sub(r"^\.", "0.", text))  # Python's float() takes 1. and .5
    try:
        return checked(key, list(values) if key == "generation.stop" else text)
    except Refused as refusal:
        raise ValueError(refusal.problems[0]) from None


def _read_launcher(step: Step, before: Sequence[str]) -> None:
    names = [wrappers.name_of(word) for word in before]
    if container := next((name for name in names if name in wrappers.CONTAINERS), None):
        step.left_out.append((container, "Run `pipeline` in that container, or change the paths to this machine's."))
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
                advice = INSTEAD.get(flag.name, "Hosts and Slurm are set under launch.")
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
        step.left_out.append((f"{ranks.program} {ranks.flag}", INSTEAD["n"]))


def _read_environment(step: Step, before: Sequence[str], outer: Mapping[str, str]) -> None:
    environment = wrappers.environment(before, outer)
    step.environment = [name for name in environment if name.startswith(_ENVIRONMENT)]
    on_one_host = not any(map(_HOST_FLAGS.fullmatch, before))
    if on_one_host and re.fullmatch(r"\d+(,\d+)*", devices := environment.get("CUDA_VISIBLE_DEVICES", "")):
        shown = f"under CUDA_VISIBLE_DEVICES={devices}"
        step.facts[programs.DEVICES] = Fact(len(devices.split(",")), shown, step.name, step.place)


def _imply_layout(step: Step) -> None:
    """Scripts from before pipeline parallelism have only --world_size, and split tensors that many ways."""
    world, pp = step.facts.get(programs.WORLD_SIZE), step.facts.get("parallel.pp")
    if world and not pp and "parallel.tp" not in step.facts and step.program is not programs.OPTIMUM_EXAMPLE:
        step.facts["parallel.tp"] = world
