"""Records each of a command's flags in its ScriptStep: as a value under the flag's key, or as left out."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.config.keys import canonical_key
from pipeline.config.synonyms import ADVICE_BY_OPTION
from pipeline.importing import programs
from pipeline.importing.flags import Flag, flag_name, flatten, is_switch
from pipeline.importing.shell import unknown
from pipeline.importing.steps import FlagValue, ScriptStep
from pipeline.importing.values import LIST_KEYS, parse_value
from pipeline.importing.vllm_options import has_setting, merge_options, option_key, with_long_name
from pipeline.redaction import mask_secrets, redact_value
from pipeline.text import shorten

# The value that upstream takes when one of these flags is given none.
_IMPLICIT_VALUES = {
    "weight_only_precision": "int8",
    "use_gemm_plugin": "float16",
    "use_gpt_attention_plugin": "float16",
}
_MAX_SHOWN_CHARACTERS = 60


def read_flags(step: ScriptStep, flags: Sequence[Flag], file_flags: Sequence[Flag]) -> None:
    """Records the flags of the command line and of its config files in the step.

    Where they differ the command line wins, except in trtllm-serve. There the winner depends on the release, so the
    value is unknown.
    """
    if step.program is programs.VLLM:
        _read_vllm_flags(step, flags, file_flags)
        return
    for flag in file_flags:
        _read_flag(step, flag)
    file_values = dict(step.given)
    for flag in flags:
        _read_flag(step, flag)

    if step.program is programs.TRTLLM_SERVE:
        for key, in_file in file_values.items():
            if in_file.value != step.given[key].value:
                step.unknown.append(f"{step.given[key]} differs from {in_file}, and which wins depends on the release.")
                step.given[key] = replace(in_file, value=None)


def _read_vllm_flags(step: ScriptStep, flags: Sequence[Flag], file_flags: Sequence[Flag]) -> None:
    """Records the flags of `vllm serve` in the step. One that has no setting is recorded as a backend option."""
    turned_off = [flag.spelling.removesuffix(":") for flag in file_flags if flag.data is False]
    if turned_off:
        step.differences.append(
            f"The config file of {step} has false for {', '.join(turned_off)}, and so does the recipe. "
            "`vllm serve` skips such an entry, so a switch that is on by default stayed on."
        )
    flags = [with_long_name(flag) for flag in flags]
    replaced = {flag.root for flag in flags}  # a flag replaces the file's whole JSON object, not only one entry
    flags = [*(with_long_name(flag) for flag in file_flags if flag.name not in replaced), *flags]
    for flag in filter(has_setting, flags):
        _read_flag(step, flag)
    for option in merge_options(step, [flag for flag in flags if not has_setting(flag)]):
        record_value(step, option_key(option.name), option, as_data=True)


def _read_flag(step: ScriptStep, flag: Flag) -> None:
    """Records one flag in the step, as a value or as left out. A flag that names a config file is skipped."""
    program = step.program
    if flag.root in program.json_flags:
        _read_json_flag(step, flag)
    elif flag.name in program.known_flags:
        key = program.special_flags.get(flag.name) or canonical_key(flag.name)
        assert key, f"{flag.name} is missing from config.synonyms"
        if key != programs.CONFIG_FILE:
            record_value(step, key, flag)
    elif flag.file and program is programs.TRTLLM_SERVE and flag.name not in programs.PLANNED_LLM_ARGUMENTS:
        for entry in flatten(flag):
            record_value(step, programs.OPTIONS_PREFIX + entry.name, entry, as_data=True)
    elif flag.file or flag.name != "build_config":  # read_file_flags has reported --build_config
        step.leave_out(flag.spelling, _advice_for(flag))


def _advice_for(flag: Flag) -> str:
    """Returns what to use in place of a flag that cannot be imported, or an empty string if we have no advice."""
    if flag.root in ADVICE_BY_OPTION:
        return ADVICE_BY_OPTION[flag.root]
    nearest = canonical_key(flag.root)
    if nearest:
        return f"The nearest setting is {nearest}."
    return ""


def _read_json_flag(step: ScriptStep, flag: Flag) -> None:
    """Records each entry of a flag's JSON object, as a value or as left out. Anything but an object gets a note."""
    keys = step.program.special_flags
    for entry in flatten(flag):
        key = keys.get(entry.name.replace("-", "_"))
        if entry.name == entry.root:
            text = "".join(entry.values)
            reason = unknown.reason(text) if unknown.is_in(text) else "the value is not a JSON object"
            step.unknown.append(f"{step.name} {flag.spelling} ({flag.file or step.place}): {reason}.")
        elif entry.root in keys:  # the setting is a mapping that takes any names
            record_value(step, keys[entry.root] + entry.name.partition(".")[2], entry, as_data=True)
        elif key:
            record_value(step, key, entry)
        elif entry.root == "speculative_config":
            record_value(step, option_key(entry.root) + entry.name.removeprefix(entry.root), entry, as_data=True)
        else:
            step.leave_out(entry.spelling)


def record_value(step: ScriptStep, key: str, flag: Flag, *, as_data: bool = False) -> None:
    """Records the flag's value in `step.given[key]`. It is None, with a note, if it is unknown, secret or invalid.

    A flag that lacks its value is only left out. The key "dtype" becomes dtype.compute or dtype.weights. With
    `as_data`, the value is whatever the flag's JSON or YAML holds, and is not parsed.
    """
    values = flag.values or _implicit_values(flag)
    if not values:
        step.leave_out(flag.spelling, "The flag has no value.")
        return
    if key == "dtype":
        key = "dtype.compute" if flag.name == "dtype" else "dtype.weights"
    if len(values) > 1 and key not in LIST_KEYS and not as_data:
        step.leave_out(f"all but the first value of {flag.spelling}", f"{key} takes one value.")
        values = values[:1]

    value = None
    shown = flag.spelling or flag.name.upper()
    place = flag.file or step.place
    text = " ".join(values)
    if unknown.is_in(text):
        if key not in (programs.INPUT_DIR, programs.OUTPUT_DIR):  # our cache replaces these folders
            step.unknown.append(f"{step.name} {shown.removesuffix(':')} ({place}): {unknown.reason(text)}.")
    elif mask_secrets(text) != text or (as_data and redact_value(flag.data, flag.name) != flag.data):
        step.leave_out(shown, "The value holds a token or a password.")
    else:
        shown = _show_with_value(flag)
        try:
            value = flag.data if as_data else parse_value(key, values)
        except ValueError as error:
            step.leave_out(shown, str(error))
    step.given[key] = FlagValue(value, shown, program=step.name, place=place, text=values[0])


def _implicit_values(flag: Flag) -> list[str]:
    """Returns a list of the one value that the flag has when it is given none, or [] if the flag needs a value."""
    if is_switch(flag.name):
        return ["true"]
    if flag.name in _IMPLICIT_VALUES:
        return [_IMPLICIT_VALUES[flag.name]]
    return []


def _show_with_value(flag: Flag) -> str:
    """Returns the flag as notes quote it, with its first value if the command spells one out."""
    if not flag.values or flag_name(flag.spelling).startswith("no_"):
        return flag.spelling or flag.name.upper()
    value = shorten(flag.values[0], _MAX_SHOWN_CHARACTERS)
    if flag.spelling.startswith("-") or flag.file:
        return f"{flag.spelling} {value}"
    return flag.spelling + value  # an operand, or a key:value pair of fill_template.py
