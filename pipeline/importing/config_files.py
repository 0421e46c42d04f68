"""The files from which a server takes more flags."""

import json
from typing import Any

from pipeline.importing import documents
from pipeline.importing.flags import Flag, flag_name, text_of
from pipeline.importing.shell import unknown
from pipeline.importing.shell.files import Document


def flags_in(document: Document | None, path: str) -> list[Flag]:
    """A flag for each key of a YAML or JSON file. A ValueError says why there are none."""
    name = unknown.blanked(path)
    if document is None:
        cause = unknown.why(path) if unknown.within(path) else f"{name} cannot be read from here"
        raise ValueError(cause)
    text, restore = unknown.hidden(document.text)
    try:
        loaded = documents.load_all(text) or [{}]
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    if len(loaded) > 1 or not isinstance(loaded[0], dict):
        cause = unknown.why(document.text) if unknown.within(document.text) else f"{name} is not one YAML mapping"
        raise ValueError(cause)
    try:
        settings: dict[str, Any] = json.loads(restore(json.dumps(loaded[0])), strict=False)
    except (TypeError, ValueError):
        raise ValueError(f"{name} has a value that no flag can take") from None

    found = []
    for key, value in settings.items():
        if value is not None:
            items = value if isinstance(value, list) else [value]
            typed = f"{unknown.blanked(key)}:"
            found.append(Flag(typed, flag_name(typed[:-1]), list(map(text_of, items)), data=value, place=name))
    return found
