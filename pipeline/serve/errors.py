"""The errors that a client of either server can get, and the translation of our refusals into the client's terms."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal

from pipeline.errors import Problem, Refused

ErrorCode = Literal["invalid_value", "unsupported_parameter", "context_length_exceeded"]
# OpenAI's and vLLM's words for a prompt that is too long. LiteLLM and others go by them, and not by the error's code.
CONTEXT_OVERFLOW_PHRASE = "maximum context length"


class BadRequest(Refused):
    """A refused request, with the `param` and `code` that OpenAI's error object gives to client programs."""

    def __init__(self, *problems: Problem | str, param: str | None, code: ErrorCode = "invalid_value") -> None:
        super().__init__(*problems)
        self.param = param
        self.code = code


class ServerBusy(Exception):
    """The server is full or is stopping. The same request may succeed later."""


def unsupported_parameter(param: str, message: str) -> BadRequest:
    """Returns the error for a request field that this server does not implement."""
    return BadRequest(message, param=param, code="unsupported_parameter")


@contextmanager
def refusals_about(param: str, *other_params: str) -> Iterator[None]:
    """Turns a Refused in the block into a BadRequest about `param`.

    If the first problem's key is among `other_params`, the BadRequest is about that key instead. The problems are
    passed on unchanged, so they must already use the API's field names.
    """
    try:
        yield
    except Refused as refusal:
        key = refusal.details[0].key
        raise BadRequest(*refusal.details, param=key if key in other_params else param) from None


@contextmanager
def translate_refusals(
    field_names: Mapping[str, str],
    max_seq_len: int,
    param: str | None,
    subject: str = "",
    code: ErrorCode = "invalid_value",
) -> Iterator[None]:
    """Turns a Refused in the block, which names our settings, into a BadRequest that names the client's fields.

    `field_names` maps each setting that a client can change to its field. `param` is reported if the first problem is
    about none of those settings. `subject`, such as "The prompt", is put before each problem's cause. A prompt that is
    too long gets the code `context_length_exceeded` in place of `code`, and a sentence that states `max_seq_len`.
    """
    try:
        yield
    except BadRequest:
        raise
    except Refused as refusal:
        original = refusal.about(subject).details if subject else refusal.details
        problems = [_translate_problem(problem, field_names) for problem in original]
        if _is_context_overflow(original[0]):
            code = "context_length_exceeded"
            problems.insert(0, Problem(f"This model's {CONTEXT_OVERFLOW_PHRASE} is {max_seq_len} tokens."))
        raise BadRequest(*problems, param=field_names.get(original[0].key or "", param), code=code) from None


def _translate_problem(problem: Problem, field_names: Mapping[str, str]) -> Problem:
    """Returns the problem with the client's field names for settings, and only the fixes that a client can apply.

    A problem that loses all its fixes, and has no advice, gets the advice "Shorten it".
    """
    fixes = []
    for fix in problem.fixes:
        if fix.keys() <= field_names.keys():
            fixes.append({field_names[key]: value for key, value in fix.items()})
    if problem.fixes and not fixes and not problem.advice:
        problem = problem._replace(advice="Shorten it")

    if problem.key and problem.key in field_names:
        problem = problem._replace(key=field_names[problem.key])
    if problem.other:
        other_key, other_value = problem.other
        problem = problem._replace(other=(field_names.get(other_key, other_key), other_value))
    return problem._replace(fixes=fixes)


def _is_context_overflow(problem: Problem) -> bool:
    """Returns whether the problem is a prompt that is too long: the only kind that has a limit and no setting."""
    return problem.limit is not None and problem.key is None
