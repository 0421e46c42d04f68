"""Finds the numbers in a text, as people and models write them."""

import re
from decimal import Decimal
from fractions import Fraction

_SIGN = r"(?<![0-9A-Za-z)-])[-+\u2212\u2013]"  # a hyphen after a word, as in "top-5", is no sign
_DIGITS = r"(?:[1-9]\d{0,2}(?:(?:,|\{,\}|[\u00a0\u2009\u202f])\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_DECIMAL = rf"(?:{_DIGITS})(?:[eE][-+]?\d{{1,4}}(?!\w))?"
_CURRENCY = r"(?:\\?[$€£¥])?"
_NUMBER = re.compile(
    rf"""
    (?P<name>(?<![\\A-Za-z])[A-Za-z]+(?:\^\{{?-?)?\d[\d.,]*)  # a name or a unit, such as CO2 or m^2
    | (?P<sign>{_SIGN})? {_CURRENCY}
      (?:
          \\[dt]?frac \{{(?P<latex_top>-?\d+)\}} \{{(?P<latex_bottom>\d+)\}}
        | (?:(?P<whole>\d+)\ (?=\d+/\d))? (?P<top>{_DECIMAL}) (?:\ ?/\ ?(?P<bottom>{_DECIMAL}))?
      )
      (?P<rest>(?:(?:%?[-\u2013]{_CURRENCY}|[/:.]|\^\{{?-?)(?:{_DECIMAL}))*)  # of a range, a date, a time or a power
    """,
    re.VERBOSE,
)


def final_number(text: str) -> Fraction | None:
    """Returns the last number in a text, exactly. Returns None if there is none, or it is part of a range or such."""
    numbers = [match for match in _NUMBER.finditer(text) if not match["name"]]
    return _value(numbers[-1]) if numbers else None


def only_number(text: str) -> Fraction | None:
    """Returns the number that the whole text is, or None."""
    match = _NUMBER.fullmatch(text)
    return _value(match) if match else None


def _value(match: re.Match[str]) -> Fraction | None:
    """Returns the value of a match of _NUMBER, or None if it is not one number."""
    if match["name"] or match["rest"]:
        return None
    denominator = _to_fraction(match["bottom"] or match["latex_bottom"] or "1")
    if not denominator:
        return None
    value = _to_fraction(match["whole"] or "0") + _to_fraction(match["top"] or match["latex_top"]) / denominator
    return value if match["sign"] in (None, "+") else -value


def _to_fraction(digits: str) -> Fraction:
    """Returns the value of a decimal, which may have separators between its thousands."""
    return Fraction(Decimal(re.sub(r"[^-+\d.eE]", "", digits)))
