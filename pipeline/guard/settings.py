"""The guard's settings, which are stored beside its copy. The API key is not among them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SETTINGS_FILE = "guard.json"


@dataclass(frozen=True)
class GuardSettings:
    """The contents of guard.json."""

    host: str = "127.0.0.1"
    allow_unauthenticated: bool = False
    allowed_hosts: Sequence[str] = ()
    max_body_bytes: int | None = None
    model: str | None = None  # if set, a request for any model is sent to this one
    system: str | None = None  # the system message of each conversation that has none
    template_args: dict[str, Any] | None = None  # only recorded, for `pipeline verify`: the server has a flag
    end_token_ids: Sequence[int] = ()
    defaults: dict[str, Any] = field(default_factory=dict)  # request fields that the server has no flag for
    json_schema: Any = None  # the schema of each answer whose request has no format or tools


def read_settings(folder: Path) -> GuardSettings:
    """Returns the settings that are stored in the folder."""
    return GuardSettings(**json.loads((folder / SETTINGS_FILE).read_bytes()))
