"""Any config is either refused cleanly, or planned and run within its limits."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import inspect as types

import pipeline
from pipeline.config.keys import KEYS
from tests import tiny
from tests.properties import seeded


def values_of(kind):
    """What a setting's type allows, in sizes that a tiny model can run."""
    match kind:
        case types.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case types.LiteralType():
            return st.sampled_from(kind.values)
        case types.IntType():
            return st.integers(kind.ge or 0, (kind.ge or 0) + 3) | st.integers(kind.ge or 0, 48)
        case types.FloatType():
            return st.floats(kind.ge or 0.125, min(kind.le or 2, 2)).map(lambda number: round(number, 3))
        case types.BoolType():
            return st.booleans()
        case types.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=2).map(json.dumps)
        case types.StrType():
            return st.sampled_from(["./tokenizer", "./prompts.txt", "./e"])
    return st.just("null")


def overrides(*sections, junk=False):
    keys = [key for key in KEYS if key.startswith(sections)]
    typos = st.sampled_from(["", "-1", "0", "1e99", "2147483647", "nan", "[", "{a:1}", "${x}", "é", "true", "1,2"])

    def of(key):
        return (values_of(types.type_info(KEYS[key])) | (typos if junk else st.nothing())).map(lambda v: f"{key}={v}")

    return st.sampled_from(keys).flatmap(of)


@pytest.fixture
def files(llama):
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    Path("tokenizer").mkdir()
    tiny.save_tokenizer(Path("tokenizer"), chat_template=tiny.TEMPLATE)


def planned(asked):
    """The Plan, or None where the refusal was a clean one."""
    try:
        return pipeline.plan(asked)
    except pipeline.Refused as refusal:
        problems = refusal.problems
    assert problems
    assert all(isinstance(problem, str) and problem.strip() for problem in problems)
    return None


def assert_within_limits(plan, asked):
    limits, generation = plan.engine.limits, plan.generation
    for key, value in dict(override.split("=", 1) for override in asked).items():
        if key.startswith(("limits.", "parallel.")) and value.isdigit():
            assert plan.settings[key] == int(value)  # a stated number is never adjusted
    assert generation.num_beams <= limits.max_beam_width
    assert limits.max_seq_len <= plan.engine.model.max_positions
    assert plan.prompts
    for prompt in plan.prompts:
        assert 0 < len(prompt.token_ids) <= min(limits.max_input_len, limits.max_seq_len - generation.max_new_tokens)


WORK = ("limits.", "generation.", "dtype.", "prompts.overflow")


@seeded(40)
@given(asked=st.lists(overrides(*WORK, "parallel.", "prompts.", "hardware.", "evaluate.", junk=True), max_size=3))
def test_any_config_is_refused_cleanly_or_planned_within_its_limits(llama, files, asked):
    if plan := planned([llama.override, *asked]):
        assert_within_limits(plan, asked)
    assert not Path("outputs").exists()


@seeded(8)
@given(asked=st.lists(overrides(*WORK), min_size=3, max_size=6), layout=st.sampled_from(["tp1", "tp1", "tp2", "pp2"]))
@pytest.mark.long
def test_any_config_that_is_not_refused_runs_within_its_limits(llama, files, asked, layout):
    asked = [llama.override, f"parallel={layout}", "prompts.file=prompts.txt", "generation.max_new_tokens=4", *asked]
    if plan := planned(asked):
        run = pipeline.run(asked, until="run")  # whose engine raises an error at any step beyond its limits
        assert_within_limits(run.plan, asked)
        assert (run.result.world_size, len(run.generations)) == (plan.world_size, len(tiny.PROMPTS))
        assert all(0 < len(row.token_ids) <= plan.generation.max_new_tokens for row in run.generations)
