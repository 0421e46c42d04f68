"""The date that a chat template prints. It is part of each prompt, so a run fixes it and its record keeps it."""

from contextlib import suppress
from copy import copy
from datetime import datetime
from pathlib import Path

import msgspec

from pipeline.errors import Problem, Refused
from pipeline.models.tokenizer import Tokenizer


def dated(tokenizer: Tokenizer, date: str) -> Tokenizer:
    """The same tokenizer, with its clock stopped."""
    stopped = copy(tokenizer)
    try:
        stopped.now = datetime.fromisoformat(date)
    except ValueError:
        advice = "Write it as 2025-01-31, or as 2025-01-31T09:30 with the time"
        raise Refused(Problem("is not a date", (), advice, "prompts.date", date)) from None
    return stopped


def prints_date(tokenizer: Tokenizer) -> bool:
    return any("strftime_now" in template.source for template in tokenizer.templates.values())


def today(tokenizer: Tokenizer, now: datetime | None) -> str:
    """With the time only if the template prints that too, so that two runs of one day have the same settings."""
    now = now or datetime.now()
    if any(template.prints_time for template in tokenizer.templates.values()):
        return now.astimezone().isoformat(timespec="seconds")
    return now.date().isoformat()


def recorded_date(run: Path) -> str | None:
    """The first release kept no date, so there it is the day on which the run began."""
    with suppress(OSError, ValueError, LookupError, TypeError, msgspec.DecodeError):
        workload = msgspec.json.decode((run / "plan.json").read_bytes())["workload"]
        if "date" in workload:
            return msgspec.convert(workload["date"], str)
        started = msgspec.json.decode((run / "result.json").read_bytes())["started"]
        return datetime.fromisoformat(started).astimezone().date().isoformat()
    return None
