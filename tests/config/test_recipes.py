"""Every packaged recipe, through the real command, on a tiny model of its family."""

from pathlib import Path

import pytest
import yaml

from pipeline.config.locations import Locations
from tests import tiny
from tests.conftest import command


def test_every_recipe_has_a_test_here():
    source = Path(__file__).read_text()
    assert [name for name in Locations().options("recipe") if f'"recipe={name}"' not in source] == []


@pytest.fixture
def llama_2(own_llama):
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=4096)
    return f"model.source={own_llama.path}"


@pytest.mark.long
def test_too_few_ranks(llama_2):
    result = command("recipe=llama7b_tp2", llama_2).result
    assert (result["world_size"], [check["passed"] for check in result["checks"]]) == (2, [True, True])


@pytest.mark.parametrize("ranks", [1, 2])
def test_tritons_rank_count(family, ranks):
    source = f"model.source={family('chatglm2').path}"
    assert command("run", "recipe=chatglm2_triton", source, f"parallel.tp={ranks}").result["world_size"] == ranks


@pytest.mark.long
def test_accidental_batch(llama_2):
    Path("book.txt").write_bytes(b"The dog sleeps on.\r\\n" * 3000 + b"The end.")
    outcome = command("recipe=llama7b_long_document", llama_2, "prompts.file=book.txt")
    (row,) = outcome.rows
    assert (len(row["prompt_token_ids"]), outcome.result["metrics"]["top1_agreement"]) == (4096 - 128, 1)
    assert row["dropped_tokens"] > 10_000


@pytest.mark.long
def test_beams(cli, family):
    model = family("baichuan1_13b")
    asked = ["recipe=baichuan13b_beams", f"model.source={model.path}", "dtype=float32", "generation.max_new_tokens=12"]
    cli("build", *asked, "backend=onnxruntime", "generation.num_beams=1")  # its engines have their limits built in
    outcome = cli("run", *asked, "backend=onnxruntime")
    assert outcome.statuses[:3] == ["cached", "done", "done"]
    for row in outcome.rows:
        assert tuple(row["token_ids"]) == model.generate(row["prompt_token_ids"], 12, num_beams=2)
    assert command(*asked[:2]).result["status"] == "ok"


def test_a_sweep_that_ends_in_a_choice(cli, llama):
    pinned = ["parallel=tp1", "dtype=float32", "generation.max_new_tokens=4", "select.max.ttft_p90_ms=1e6"]
    shown = cli("recipe=choose", llama.override, *pinned).out
    assert "2 of 2 runs" in shown
    assert "top1_agreement ≥ 0.9" in shown


@pytest.mark.parametrize("recipe", ["recipe=beams", "recipe=story", "recipe=small"])
@pytest.mark.long
def test_recipes_for_the_default_model(llama, recipe):
    outcome = command(recipe, llama.override, "evaluate=speed")
    assert all(row["token_ids"] for row in outcome.rows)
    assert outcome.result["notes"] == []


def test_a_recipe_with_too_many_values_is_refused_before_its_nodes_are_built(refusal, monkeypatch, tmp_path):
    recipe = tmp_path / "large.yaml"
    recipe.write_text("vars:\n" + "".join(f"  k{number}: 1\n" for number in range(900_000)))
    compose = yaml.compose

    def small_only(text, **how):
        assert len(text) < 100_000
        return compose(text, **how)

    monkeypatch.setattr(yaml, "compose", small_only)
    said = refusal("plan", f"recipe={recipe}")
    assert "100,000 values" in said
    assert "alias" not in said.replace(str(recipe), "")
