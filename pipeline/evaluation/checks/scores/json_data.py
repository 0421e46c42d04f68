"""Reads JSON, and compares it as data."""

import json
from typing import Any, NoReturn

NOT_JSON = object()  # None would be JSON's null


def parse_whole(text: str) -> Any:
    """Returns the JSON value that the whole text is, or NOT_JSON."""
    try:
        return json.loads(text.strip(), parse_constant=_reject_constant)
    except (ValueError, RecursionError):
        return NOT_JSON


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def is_same_data(first: Any, second: Any) -> bool:
    """Returns whether two JSON values are equal. 1 equals 1.0, but unlike in Python it does not equal true."""
    pairs = [(first, second)]
    while pairs:  # a loop, since an answer may be nested too deeply for recursion
        left, right = pairs.pop()
        if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
            pairs += [(left[key], right[key]) for key in left]
        elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
            pairs += zip(left, right, strict=True)
        elif isinstance(left, bool) != isinstance(right, bool) or left != right:
            return False
    return True
