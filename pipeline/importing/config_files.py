"""Reads the files from which a command takes more flags, such as that of `vllm serve --config`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.importing import documents, programs
from pipeline.importing.flags import Flag, flag_name, to_flag_text
from pipeline.importing.shell import unknown
from pipeline.importing.steps import ScriptStep

_NOT_FOLDERS = ("auto", "vllm")  # the values of --generation-config that name no folder


def read_file_flags(step: ScriptStep, flags: Sequence[Flag], wrapper_words: Sequence[str]) -> list[Flag] | None:
    """Returns the flags in the config files that `flags` name, and in vLLM's --generation-config folder.

    Returns None, and adds a note to the step, if a file cannot be read. That of --build_config is never read.
    """
    if any(flag.name == "build_config" for flag in flags):
        step.unknown.append(f"{step} takes more settings from --build_config, whose file is not read.")
        return None

    file_flags: list[Flag] = []
    for flag in flags:
        if step.program.special_flags.get(flag.name) == programs.CONFIG_FILE and flag.values:
            found = _read_file(step, flag, flag.values[0], wrapper_words)
            if found is None:
                return None
            file_flags += found

    if step.program is not programs.VLLM:
        return file_flags
    generation_flags = _read_generation_config(step, [*file_flags, *flags], wrapper_words)
    if generation_flags is None:
        return None
    return [*generation_flags, *file_flags]  # first, since the other flags override them


def _read_generation_config(step: ScriptStep, flags: Sequence[Flag], wrapper_words: Sequence[str]) -> list[Flag] | None:
    """Returns the settings of vLLM's `--generation-config FOLDER`, as entries of --override-generation-config.

    Returns [] if no flag names a folder, and None, with a note in the step, if the folder's file cannot be read.
    """
    folder_flag = {flag.name: flag for flag in flags}.get("generation_config")
    if not folder_flag or not folder_flag.values or folder_flag.values[0] in _NOT_FOLDERS:
        return []
    found = _read_file(step, folder_flag, f"{folder_flag.values[0]}/generation_config.json", wrapper_words)
    if found is None:
        return None
    return [
        replace(flag, name=f"override_generation_config.{flag.name}")
        for flag in found
        if flag.name in programs.VLLM_GENERATION_KEYS
    ]


def _read_file(step: ScriptStep, flag: Flag, path: str, wrapper_words: Sequence[str]) -> list[Flag] | None:
    """Returns a flag for each key of the file at `path`, which `flag` names.

    Returns None, and adds a note to the step, if the file cannot be read or is not one mapping.
    """
    name = unknown.with_ellipses(path)
    file = step.command.files.read(path, wrapper_words)
    if file:
        try:
            return _to_flags(_parse_mapping(file.text, name), name)
        except ValueError as error:
            cause = str(error)
    elif unknown.is_in(path):
        cause = unknown.reason(path)
    else:
        cause = f"{name} cannot be read on this machine"
    step.unknown.append(f"{step} takes more settings from {flag.spelling}, but {cause}. The recipe lacks them.")
    return None


def _parse_mapping(text: str, file_name: str) -> dict[str, Any]:
    """Returns the mapping in a YAML or JSON file, or {} for an empty file. Raises ValueError for anything else."""
    parsable_text, restore_unknowns = unknown.with_placeholders(text)
    try:
        loaded = documents.load_all(parsable_text) or [{}]
    except ValueError as error:
        raise ValueError(f"{file_name} {error}") from None

    if len(loaded) > 1 or not isinstance(loaded[0], dict):
        if unknown.is_in(text):
            raise ValueError(unknown.reason(text))
        raise ValueError(f"{file_name} is not one YAML mapping")

    try:  # going through JSON text restores the unknown values at every depth
        mapping: dict[str, Any] = json.loads(restore_unknowns(json.dumps(loaded[0])), strict=False)
    except (TypeError, ValueError):
        raise ValueError(f"{file_name} has a value that no flag can take") from None
    return mapping


def _to_flags(mapping: dict[str, Any], file_name: str) -> list[Flag]:
    """Returns a flag for each key that has a value."""
    flags = []
    for key, value in mapping.items():
        if value is None:
            continue
        name = unknown.with_ellipses(key)
        items = value if isinstance(value, list) else [value]
        texts = [to_flag_text(item) for item in items]
        flags.append(Flag(f"{name}:", flag_name(name), texts, data=value, file=file_name))
    return flags
