"""What a run was asked to do, kept in its folder: enough to repeat or continue it with nothing else at hand."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from pipeline.errors import Refused
from pipeline.spec.base import Frozen
from pipeline.spec.plan import Stage
from pipeline.spec.work import Chat
from pipeline.store.files import read_versioned, to_json, write_atomically

REQUEST = "request.json"
PROMPTS = "prompts.jsonl"
REQUEST_VERSION = 1


class RunRequest(Frozen, frozen=True):
    format_version: int
    command: tuple[str, ...]
    until: Stage
    settings: dict[str, Any]  # by dotted key, with each `auto` resolved
    stated: tuple[str, ...]  # the keys that the user gave
    automatic: tuple[str, ...]  # the keys that were `auto`


class _Row(Frozen, frozen=True):
    prompt: str | Chat


def write_request(folder: Path, request: RunRequest, prompts: Iterable[str | Chat]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / PROMPTS, msgspec.json.Encoder().encode_lines(map(_Row, prompts)))
    write_atomically(folder / REQUEST, to_json(request))


def read_request(folder: Path) -> RunRequest:
    if not (folder / REQUEST).exists():
        cause = f"it has no {REQUEST}" if folder.exists() else "it does not exist"
        raise Refused(f"{folder} is not the record of a run: {cause}. Give a folder from outputs/runs.")
    return read_versioned(folder / REQUEST, RunRequest, REQUEST_VERSION)


def read_recorded_prompts(folder: Path) -> list[str | Chat]:
    try:
        return [row.prompt for row in msgspec.json.Decoder(_Row).decode_lines((folder / PROMPTS).read_bytes())]
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Refused(f"{folder / PROMPTS} cannot be read: {cause}. Restore it, or give prompts.file.") from None
