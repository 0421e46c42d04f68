"""How a problem is worded. Every other test asserts on a problem's data."""

import pytest

from pipeline.errors import Problem, ProblemCollector, Rebuild, Refused, cite, closest_match, did_you_mean

TOO_MANY_BEAMS = Problem(
    "exceeds {}",
    fixes=[{"limits.max_beam_width": 4}],
    key="generation.num_beams",
    value=4,
    limit=2,
    other=("limits.max_beam_width", 2),
)


@pytest.mark.parametrize(
    ("problem", "sentence"),
    [
        (Problem("weights.bin is cut short."), "weights.bin is cut short."),
        (Problem("The disk is full", advice="Free some space"), "The disk is full. Free some space."),
        (
            Problem("is not a setting", advice="Did you mean seed?", subject="sed", origin="r.yaml"),
            "sed (set in r.yaml) is not a setting. Did you mean seed?",
        ),
        (TOO_MANY_BEAMS, "generation.num_beams=4 exceeds limits.max_beam_width=2. Try limits.max_beam_width=4."),
        (
            Problem("is too large", [{"a": 1, "b": True}, {"c": "x"}], "Use more GPUs", "a", 2, origin='recipe "r"'),
            'a=2 (set in recipe "r") is too large. Use more GPUs, or try a=1 b=true or c=x.',
        ),
        (
            Problem("is too long", [Rebuild({"limits.max_seq_len": 9})], key="prompts.text", subject="Prompt 3 of 5"),
            "Prompt 3 of 5 is too long. Try a new engine built with limits.max_seq_len=9.",
        ),
    ],
)
def test_a_sentence_gives_the_cause_and_then_the_remedy(problem, sentence):
    assert problem.sentence() == sentence


def test_a_reader_can_have_its_own_names_for_settings():
    names = {"generation.num_beams": "beam_width", "limits.max_beam_width": "max_beams"}
    assert TOO_MANY_BEAMS.sentence(names) == "beam_width=4 exceeds max_beams=2. Try max_beams=4."


@pytest.mark.parametrize(("value", "typed"), [(None, "null"), (False, "false"), ((0, 1), "[0,1]"), ("é b", "é b")])
def test_a_value_is_cited_as_it_is_typed(value, typed):
    assert cite("key", value) == f"key={typed}"


def test_a_refusal_lists_each_distinct_problem_once():
    problems = ProblemCollector()
    problems.add("The disk is full.")
    with problems.gather():
        raise Refused(Problem("is odd", key="a", value=1), "The disk is full.")
    with pytest.raises(Refused) as raised:
        problems.check()
    assert str(raised.value) == "Refused: 2 problems\n  The disk is full.\n  a=1 is odd"
    assert raised.value.about("Row 2").problems[1] == "Row 2 is odd"


NAMES = [
    *("temperature", "top_k", "top_p", "max_tokens", "num_beams", "seed", "stop", "stream", "presence_penalty"),
    *("max_batch_size", "max_seq_len", "max_input_len", "ttft_ms", "ttft_p90_ms"),
    *("int4", "int8", "h100", "a10", "llama3_8b", "smollm2", "build", "plan", "--dry-run"),
]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("tempurture", "temperature"),
        ("topK", "top_k"),
        ("Max-Tokens", "max_tokens"),
        ("mac_tokens", "max_tokens"),
        ("num_beam", "num_beams"),
        ("max_batch", "max_batch_size"),
        ("ttft_p90", "ttft_p90_ms"),
        ("sed", "seed"),
        ("biuld", "build"),
        ("paln", "plan"),
        ("smolm2", "smollm2"),
        ("--dryrun", "--dry-run"),
    ],
)
def test_a_typo_is_matched(typed, meant):
    assert closest_match(typed, NAMES) == meant
    assert did_you_mean(typed, NAMES) == f" Did you mean {meant}?"


@pytest.mark.parametrize(
    "typed",
    [
        *("min_tokens", "top_a", "length_penalty", "tpot_ms", "step", "store", "play", "banana"),  # other words
        *("int3", "a100", "v100", "llama3_70b", "ttft_p95_ms"),  # other numbers and models
        *("max_len", "", "--"),  # ambiguous or empty
    ],
)
def test_a_name_that_is_no_typo_gets_no_suggestion(typed):
    assert closest_match(typed, NAMES) is None
    assert did_you_mean(typed, NAMES) == ""
