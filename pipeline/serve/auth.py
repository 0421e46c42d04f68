"""Takes a server's API key from the environment."""

import os

from pipeline.errors import Refused
from pipeline.guard.access import API_KEY_VARIABLE


def pop_api_key() -> str | None:
    """Returns the API key and removes it from the environment, so that it reaches no rank, job script or log.

    Returns None if the variable is unset or blank. Raises Refused if an HTTP header could not carry the key.
    """
    key = os.environ.pop(API_KEY_VARIABLE, "").strip()
    if not all("!" <= character <= "~" for character in key):
        raise Refused(
            f"{API_KEY_VARIABLE} has a space or a non-ASCII character, which an HTTP header cannot carry. Change it."
        )
    return key or None
