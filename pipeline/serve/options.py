"""The fields of a client's request that are no `generation` settings."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import msgspec

OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


class RequestOptions(msgspec.Struct, kw_only=True):
    """Under the names that OpenAI and vLLM give them."""

    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: Any = None

    @staticmethod
    def split(asked: Mapping[str, Any]) -> tuple["RequestOptions", dict[str, Any]]:
        """Returns the options among a request's fields, and the other fields."""
        options = {name: value for name, value in asked.items() if name in RequestOptions.__struct_fields__}
        return RequestOptions(**options), {name: value for name, value in asked.items() if name not in options}

    def cache_owner(self) -> str | None:
        """Returns a digest of the `OWNER_FIELDS`, or None if the request has none. An empty one names nobody."""
        given = {name: getattr(self, name) for name in OWNER_FIELDS if getattr(self, name) not in (None, "")}
        if not given:
            return None
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()
