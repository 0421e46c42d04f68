"""For problems that data alone does not tell apart: an assertion on the numbers, names and field terms in them."""

from tests.problems import find_problem


def problem_naming(problems, *facts, **expected):
    """Returns the one problem whose cause or advice has every fact, and whose fields have the expected values."""
    naming = [problem for problem in problems if all(fact in f"{problem.cause} {problem.advice}" for fact in facts)]
    assert naming, f"no problem names {facts}, among {problems}"
    return find_problem(naming, **expected)
