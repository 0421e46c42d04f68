"""Fixes the date that a chat template prints. The date is part of each prompt, so a run's record keeps it."""

from copy import copy
from datetime import datetime

from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer


def with_fixed_date(tokenizer: Tokenizer, date: str) -> Tokenizer:
    """Returns a copy of the tokenizer whose templates print `date`. Raises Refused if that is not an ISO date."""
    fixed = copy(tokenizer)
    try:
        fixed.now = datetime.fromisoformat(date)
    except ValueError:
        advice = "Write it as 2025-01-31, or as 2025-01-31T09:30 with the time"
        raise Refused(Problem("is not a date", advice=advice, key="prompts.date", value=date)) from None
    return fixed


def prints_date(tokenizer: Tokenizer) -> bool:
    """Returns whether any of the tokenizer's chat templates reads the clock."""
    return any("strftime_now" in template.source for template in tokenizer.templates.values())


def current_date(tokenizer: Tokenizer, now: datetime | None) -> str:
    """Returns the date of `now`, or today's if that is None, in ISO form.

    The time is included only if a template prints it, so that two runs on one day otherwise have the same settings.
    """
    now = now or datetime.now()
    if any(template.prints_time for template in tokenizer.templates.values()):
        return now.astimezone().isoformat(timespec="seconds")
    return now.date().isoformat()
