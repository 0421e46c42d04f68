"""Finds the endpoint and the model that are to be verified."""

import re
from urllib.parse import urlsplit

from pipeline.client import ModelCard, OpenAIClient
from pipeline.errors import Failed, Problem, Refused
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.text import join_first, pluralize

_API_SUFFIX = re.compile(r"(/v1(/(chat/completions|completions|responses|models))?)?/*$")
_MAX_LISTED_MODELS = 8


def parse_base_url(url: str) -> str:
    """Returns the base URL, ending in /v1, of an address that may be given with or without /v1 and a route.

    Raises Refused if the address is not valid. The message does not quote the address, which may hold a secret.
    """
    if not _is_http_url(url):
        raise Refused("The endpoint is not an HTTP address. Write it after the run, as in http://127.0.0.1:8000/v1.")

    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise Refused(
            f"The address has a user, a password or a query, and would be recorded. Put a key in {API_KEY_VARIABLE}."
        )
    return f"{parts.scheme}://{parts.netloc}{_API_SUFFIX.sub('', parts.path)}/v1"


def _is_http_url(url: str) -> bool:
    """Returns whether the text is an HTTP or HTTPS URL, in printable ASCII, with a host and a usable port."""
    if not all("!" <= character <= "~" for character in url):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def find_model(client: OpenAIClient, model_name: str | None, default_name: str) -> ModelCard:
    """Returns the card of the model named `model_name` or, if that is None, of `default_name` or of the only model.

    Raises Refused if there is no such model. This is the first request, so an unreachable server is a refusal too.
    """
    try:
        cards = {card.id: card for card in client.list_models()}
    except Failed as failure:
        raise Refused(str(failure)) from None

    wanted = model_name or default_name
    if wanted in cards:
        return cards[wanted]
    names = list(cards)
    if len(names) == 1 and not model_name:
        return cards[names[0]]

    cause = f"{client.base_url} has {pluralize(len(names), 'model')}"
    if model_name:
        cause += f" and none is {model_name}"
    if not names:
        raise Refused(f"{cause}. Wait until it has loaded one.")
    raise Refused(Problem(f"{cause}: {join_first(names, _MAX_LISTED_MODELS)}", fixes=[{"serve.model_name": names[0]}]))
