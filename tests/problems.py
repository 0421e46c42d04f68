"""Assertions on a problem's data. Only tests/test_errors.py checks how a problem is worded."""

import pytest

from pipeline.errors import Refused


def problems_of(function, *args, **kwargs):
    """Returns the problems with which the call is refused."""
    with pytest.raises(Refused) as raised:
        function(*args, **kwargs)
    return list(raised.value.details)


def find_problem(problems, **expected):
    """Returns the one problem whose fields have the expected values, such as key=, value=, limit= and fixes=."""
    matches = [problem for problem in problems if _has_fields(problem, expected)]
    assert len(matches) == 1, f"{len(matches)} problems have {expected}, among {problems}"
    return matches[0]


def only_problem(problems, **expected):
    """Returns the problem, having checked that there is no other and that its fields have the expected values."""
    assert len(problems) == 1, problems
    return find_problem(problems, **expected)


def _has_fields(problem, expected):
    fields = problem._asdict() | {"fixes": list(problem.fixes)}
    return all(fields[name] == value for name, value in expected.items())
