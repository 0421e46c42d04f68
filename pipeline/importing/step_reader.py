"""From a command's words to the step that it is."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pipeline.config.keys import canonical_key
from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import flags, programs, wrappers
from pipeline.importing.config_files import flags_in
from pipeline.importing.flags import Flag
from pipeline.importing.launchers import read_environment, read_launcher
from pipeline.importing.programs import Program
from pipeline.importing.shell import unknown
from pipeline.importing.shell.command import Command
from pipeline.importing.steps import Fact, Step
from pipeline.importing.values import LISTS, typed
from pipeline.redaction import mask_secrets, redact_value
from pipeline.text import pluralize, shorten

_FOLDERS = (programs.READS, programs.WRITES)
_ONLY_PRINTS = re.compile(r"-h|--help(=.*)?|--version")
_MODEL_NAME = re.compile(r"[\w./~-]*/[\w.-]+/?")
_NAMES_NO_MODEL = re.compile(r"key|tok|secret|pass|auth|dir|path|file|template|config|plugin|parser|ssl|uds|endpoint")
# What upstream takes for a flag that is given no value.
_BARE = {"weight_only_precision": "int8", "use_gemm_plugin": "float16", "use_gpt_attention_plugin": "float16"}


def read_step(command: Command) -> Step | None:
    """None if the command starts none of the programs, or only asks one for its help."""
    if not (found := _find_program(command.words)):
        return None
    program, name, before, after = found
    given, operands = flags.split(after, program.known_flags)
    if program is programs.FILL_TEMPLATE:
        given, operands = _substitutions(after[-1] if after else ""), []
    if any(map(_ONLY_PRINTS.fullmatch, after)):
        return None
    if program.common_name and not any(flag.name in program.known_flags for flag in given):
        return None
    if program is programs.TRTLLM_SERVE and operands and operands[0] in programs.TRTLLM_SERVE_OTHERS:
        return None

    step = Step(program, name, command)
    operands_known = _name_operands(step, given, operands)
    from_files = _file_flags(step, given, before)
    _read_flags(step, given, from_files or [])
    if program.serves and program.operands and "model.source" not in step.facts:
        _find_model(step, given)
    if operands_known and from_files is not None:  # or else a flag that was not seen may replace a default
        for key, (flag, value) in program.defaults.items():
            step.defaults[key] = Fact(value, f"{flag} {value} by default", name, step.place)
    read_launcher(step, before)
    read_environment(step, before, command.environment)
    _imply_layout(step)
    return step


def _find_program(words: Sequence[str]) -> tuple[Program, str, Sequence[str], Sequence[str]] | None:
    """With its name, and the words before and after it."""
    for at in wrappers.program_positions(words):
        start = [re.sub(r"[:@].*", "", wrappers.base_name(words[at])), *words[at + 1 : at + 3]]  # less an image's tag
        if start[0].startswith(programs.VLLM_IMAGE):
            if not wrappers.starts_an_image(words[:at]) or start[1:] == ["vllm", "serve"]:
                continue
            start[0] = programs.VLLM_IMAGE
        for program in programs.PROGRAMS:
            for name in program.names:
                if start[: len(parts := name.split())] == parts:
                    return program, name, words[:at], words[at + len(parts) :]
    return None


def _substitutions(text: str) -> list[Flag]:
    pairs = re.findall(rf"(?:^|,)(\w+):((?:{unknown.PATTERN}|\\.|[^,])*)", text)
    return [Flag(f"{key}:", key, [re.sub(r"\\(.)", r"\1", value)]) for key, value in pairs]


def _name_operands(step: Step, given: list[Flag], operands: list[str]) -> bool:
    """Adds the flag that each operand stands for to `given`. Returns whether no flags can hide in the rest."""
    # No word is shown, since one may be a key.
    joined = [word for word in operands if word.lstrip().startswith("-") and re.search(r"\s", word)]
    if joined:
        step.unknown.append(
            f"{step} has {pluralize(len(joined), 'word')} with both a flag and a space, which it would refuse. "
            "Give each flag and each value as a word of its own."
        )
    rest = [word for word in operands if word not in joined]
    for role in step.program.operands:
        if rest and role not in [flag.name for flag in given]:
            given.append(Flag("", role, [rest.pop(0)]))
    hidden = [word for word in rest if unknown.within(word)]
    step.unknown += [f"{step} may have more flags: {unknown.why(word)}." for word in hidden]
    if stray := len(rest) - len(hidden):
        step.left_out.append((pluralize(stray, "more word"), "No flag of its own takes that."))
    return not (hidden or joined)


def _file_flags(step: Step, given: Sequence[Flag], launchers: Sequence[str]) -> list[Flag] | None:
    """The flags in the files that the command names, or None if one of those cannot be read."""

    def read(flag: Flag, path: str) -> list[Flag]:
        try:
            return flags_in(step.command.files.read(path, launchers), path)
        except ValueError as error:
            step.unknown.append(f"{step} takes more settings from {flag.typed}, but {error}. The recipe lacks them.")
            raise

    found: list[Flag] = []
    if any(flag.name == "build_config" for flag in given):
        step.unknown.append(f"{step} takes more settings from --build_config, whose file is not read.")
        return None
    try:
        for flag in given:
            if step.program.own.get(flag.name) == programs.CONFIG_FILE and flag.values:
                found += read(flag, flag.values[0])
        source = {flag.name: flag for flag in (*found, *given)}.get("generation_config")
        if step.program is programs.VLLM and source and source.values[:1] not in ([], ["auto"], ["vllm"]):
            defaults = read(source, f"{source.values[0]}/generation_config.json")
            # As entries of the flag that overrides them, and ahead of it.
            found[:0] = [
                replace(flag, name=f"override_generation_config.{flag.name}")
                for flag in defaults
                if flag.name in programs.VLLM_GENERATION
            ]
    except ValueError:
        return None
    return found


def _read_flags(step: Step, given: Sequence[Flag], from_files: Sequence[Flag]) -> None:
    """The command line wins over a file, except in trtllm-serve, where that depends on the release."""
    replaced = {flag.root for flag in given} if step.program is programs.VLLM else set()
    for flag in from_files:
        if flag.name not in replaced:
            _read_flag(step, flag)
    in_file = dict(step.facts)
    for flag in given:
        _read_flag(step, flag)
    if step.program is not programs.TRTLLM_SERVE:
        return
    for key, fact in in_file.items():
        if fact.value != step.facts[key].value:
            step.unknown.append(f"{step.facts[key]} differs from {fact}, and which wins depends on the release.")
            step.facts[key] = replace(fact, value=None)


def _read_flag(step: Step, flag: Flag) -> None:
    program = step.program
    if flag.root in program.objects:
        _read_object(step, replace(flag, name=flag.name.replace(flag.root, program.objects[flag.root], 1)))
    elif flag.name in program.known_flags:
        key = program.own.get(flag.name) or canonical_key(flag.name)
        assert key, f"{flag.name} is missing from config.synonyms"
        if key != programs.CONFIG_FILE:
            _state(step, key, flag)
    elif flag.place and program is programs.TRTLLM_SERVE and flag.name not in programs.LLM_ARGUMENTS_NOT_PASSED:
        for entry in flags.entries(flag):
            _state(step, f"{programs.OPTIONS}{entry.name}", entry, keeps_type=True)
    elif flag.place or flag.name != "build_config":
        step.left_out.append((flag.typed, _advice(flag)))


def _advice(flag: Flag) -> str:
    if flag.root in ADVICE_BY_OPTION:
        return ADVICE_BY_OPTION[flag.root]
    near = canonical_key(flag.root)
    return f"The nearest setting is {near}." if near else ""


def _read_object(step: Step, flag: Flag) -> None:
    own = step.program.own
    for entry in flags.entries(flag):
        if entry.name == entry.root:
            text = "".join(entry.values)
            why = unknown.why(text) if unknown.within(text) else "it is not a JSON object"
            step.unknown.append(f"{step.name} {flag.typed} ({flag.place or step.place}): {why}.")
        elif entry.root in own:  # a mapping of any names
            _state(step, own[entry.root] + entry.name.partition(".")[2], entry, keeps_type=True)
        elif key := own.get(entry.name.replace("-", "_")):
            _state(step, key, entry)
        else:
            step.left_out.append((entry.typed, ""))


def _state(step: Step, key: str, flag: Flag, *, keeps_type: bool = False) -> None:
    """Records the flag's value under `key`. With `keeps_type`, that is whatever its JSON or YAML held."""
    bare = "true" if flags.is_switch(flag.name) else _BARE.get(flag.name)
    values = flag.values or ([bare] if bare else [])
    if not values:
        step.left_out.append((flag.typed, "It has no value."))
        return
    if key == "dtype":
        key = "dtype.compute" if flag.name == "dtype" else "dtype.weights"
    if key not in LISTS and not keeps_type and values[1:]:
        step.left_out.append((f"all but the first value of {flag.typed}", f"{key} takes one."))
        values = values[:1]

    text, value, shown, place = values[0], None, flag.typed or flag.name.upper(), flag.place or step.place
    if unknown.within(whole := " ".join(values)):
        if key not in _FOLDERS:  # which the cache replaces
            step.unknown.append(f"{step.name} {shown.removesuffix(':')} ({place}): {unknown.why(whole)}.")
    elif mask_secrets(whole) != whole or (keeps_type and redact_value(flag.data, flag.name) != flag.data):
        step.left_out.append((shown, "Its value holds a token or a password."))
    else:
        if flag.values and not flags.flag_name(flag.typed).startswith("no_"):
            space = " " if flag.typed.startswith("-") or flag.place else ""
            shown = f"{flag.typed}{space}{shorten(text, 60)}"
        try:
            value = flag.data if keeps_type else typed(key, values)
        except ValueError as error:
            step.left_out.append((shown, str(error)))
    step.facts[key] = Fact(value, shown, step.name, place, text)


def _find_model(step: Step, given: Sequence[Flag]) -> None:
    """A switch that is newer than our list takes the model for its value."""
    strays = list(_stray_models(step, given))
    if len(strays) == 1 and not step.unknown:
        step.unknown.append(f"{step} has no other model, so {strays[0].typed} is taken for a switch before the model.")
        _state(step, "model.source", Flag("", "model", strays[0].values))
    else:
        step.unknown.append(f"{step} names no model.")
        step.facts["model.source"] = Fact(None, "MODEL", step.name, step.place)


def _stray_models(step: Step, given: Sequence[Flag]) -> Iterator[Flag]:
    for flag in given:
        if flag.root in step.program.known_flags or _NAMES_NO_MODEL.search(flag.name):
            continue
        if "api_key".startswith(flag.name) or "hf_token".startswith(flag.name):  # abbreviated
            continue
        if flag.values and _MODEL_NAME.fullmatch(flag.values[0]):
            yield flag


def _imply_layout(step: Step) -> None:
    """Scripts from before pipeline parallelism have only --world_size, and split tensors that many ways."""
    world, pp = step.facts.get(programs.WORLD_SIZE), step.facts.get("parallel.pp")
    if world and not pp and "parallel.tp" not in step.facts and step.program is not programs.OPTIMUM_EXAMPLE:
        step.facts["parallel.tp"] = world
