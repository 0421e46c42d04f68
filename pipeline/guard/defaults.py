"""Fills in what a request leaves out, where vLLM has no flag for the default."""

from typing import Any

from .access import cache_owner
from .settings import GuardSettings

_Body = dict[str, Any]

CHAT_ROUTE = "/v1/chat/completions"
RESPONSES_ROUTE = "/v1/responses"
ROUTES = ("/v1/completions", CHAT_ROUTE, RESPONSES_ROUTE)

_SYSTEM_ROLES = ("system", "developer")
_FORMAT_FIELDS = ("tools", "response_format", "structured_outputs", "text")
_BEAM_FIELDS = ("use_beam_search", "n", "length_penalty")
# A request with one of these is not answered by the server's default beam search.
_EXCLUDES_BEAMS = ("temperature", "stream", "stop", "logit_bias", "logprobs", "min_tokens", "n")


def with_defaults(body: _Body, route: str, settings: GuardSettings) -> _Body:
    """Returns the body with the server's defaults, its system prompt, and a `cache_salt` for the request's owner.

    A field of the wrong type is left for vLLM to refuse.
    """
    given = {name: value for name, value in body.items() if value is not None}
    added = {name: value for name, value in _compatible_defaults(given, route, settings).items() if name not in given}
    filled = body | added

    stop_token_ids = given.get("stop_token_ids", [])
    if settings.end_token_ids and not given.get("ignore_eos") and isinstance(stop_token_ids, list):
        filled["stop_token_ids"] = [*stop_token_ids, *settings.end_token_ids]
    if settings.model:
        filled["model"] = settings.model
    if settings.system:
        filled |= _system_fields(given, route, settings.system)

    filled["cache_salt"] = cache_owner(given)  # vLLM itself keeps prefixes apart only by this field
    return filled


def _compatible_defaults(given: _Body, route: str, settings: GuardSettings) -> _Body:
    """Returns the default fields, without those that conflict with what the client asks for."""
    defaults = dict(settings.defaults)
    has_own_format = any(given.get(name) for name in _FORMAT_FIELDS)
    if has_own_format:
        defaults.pop("stop", None)
    elif settings.json_schema is not None:
        defaults["structured_outputs"] = {"json": settings.json_schema}

    excludes_beams = any(given.get(name) for name in _EXCLUDES_BEAMS) or given.get("use_beam_search") is False
    if has_own_format or excludes_beams or route == RESPONSES_ROUTE:
        return {name: value for name, value in defaults.items() if name not in _BEAM_FIELDS}
    return defaults


def _system_fields(given: _Body, route: str, system: str) -> _Body:
    """Returns the fields that begin a conversation with the system prompt, or {} if the client has one of its own."""
    messages = given.get("messages")
    if route == CHAT_ROUTE and isinstance(messages, list) and messages and not _has_system_message(messages):
        return {"messages": [{"role": "system", "content": system}, *messages]}
    if route == RESPONSES_ROUTE and "instructions" not in given and not _has_system_message(given.get("input")):
        return {"instructions": system}
    return {}


def _has_system_message(messages: object) -> bool:
    if not isinstance(messages, list):
        return False
    return any(isinstance(message, dict) and message.get("role") in _SYSTEM_ROLES for message in messages)
