"""What is reused, what is made again, and what the plan says about it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from tests import tiny

REUSED, REBUILT, BOTH = ("reuse", "reuse"), ("reuse", "build"), ("build", "build")


def build(model, *overrides):
    return pipeline.run([model.override, *overrides], until="build")


def actions(plan):
    return plan.stages["convert"].action, plan.stages["build"].action


@pytest.mark.parametrize(
    ("change", "expected", "named"),
    [
        ("prompts.text=Something else", REUSED, ""),
        ("generation.temperature=0.5", REUSED, ""),
        ("generation.max_new_tokens=100", REUSED, ""),
        ("launch.threads=7", REUSED, ""),
        ("dtype=fp32", REUSED, ""),
        ("limits.max_batch_size=8", REUSED, ""),
        ("limits.max_batch_size=2", REUSED, ""),
        ("generation.num_beams=2", REUSED, ""),
        ("dtype=int8", REBUILT, "dtype.weights (none → int8)"),
        ("parallel=tp2", BOTH, "parallel.tp (1 → 2) changed"),
        ("dtype=bf16", BOTH, "dtype.compute (float32 → bfloat16) changed"),
    ],
)
def test_a_change_redoes_only_what_depends_on_it(llama, change, expected, named):
    build(llama)
    plan = pipeline.plan([llama.override, change])
    assert actions(plan) == expected
    assert named in plan.stages["build"].reason
    statuses = [stage.status for stage in build(llama, change).stages.values()][:2]
    assert statuses == ["cached" if action == "reuse" else "done" for action in expected]


def test_weights_are_known_by_content(llama, own_llama):
    build(llama)
    assert actions(pipeline.plan([own_llama.override])) == REUSED
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    assert pipeline.plan([own_llama.override]).stages["build"].reason == "model.tokenizer changed"
    tiny.native(own_llama.path, "llama", seed=1)
    assert pipeline.plan([own_llama.override]).stages["convert"].reason == "model.weights changed"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def raise_a_limit(path):
    path.write_text(path.read_text().replace('"max_beam_width": 1', '"max_beam_width": 2'))


@pytest.mark.parametrize(
    ("stage", "file", "harm", "said"),
    [
        ("build", "rank0/weights.bin", flip_a_bit, "rank0/weights.bin has changed"),
        ("build", "tokenizer/tokenizer.json", Path.unlink, "tokenizer.json is missing"),
        ("build", "manifest.json", raise_a_limit, "manifest.json has been edited"),
        ("build", "manifest.json", lambda path: path.write_text("{"), "manifest.json cannot be read"),
        ("convert", "rank0.safetensors", flip_a_bit, "rank0.safetensors has changed"),
    ],
)
def test_damage_is_noticed_and_mended(refusal, llama, stage, file, harm, said):
    folder = Path(build(llama).stages[stage].path)
    harm(folder / file)
    assert said in pipeline.plan([llama.override]).stages[stage].reason
    assert said in refusal("inspect", folder)
    assert build(llama).stages[stage].status == "done"
    assert actions(pipeline.plan([llama.override])) == REUSED


def test_a_folder_of_the_wrong_kind_is_named_for_what_it_is(refusal, llama):
    for command in ("replay", "report"):
        assert "does not exist" in refusal(command, "outputs/latest")
    checkpoint, engine = (stage.path for stage in list(build(llama).stages.values())[:2])
    assert f"Give the engine that it used: {engine}" in refusal("inspect", "outputs/latest")
    assert f"Give the engine that it used: {engine}" in refusal("run", "engine=outputs/latest")
    assert f"Give its folder: {engine}" in refusal("inspect", f"{engine}/manifest.json")
    assert f"Did you mean engine={engine}?" in refusal("run", engine)
    assert f"Did you mean model.source={llama.path}?" in refusal("run", llama.path)
    for folder in (checkpoint, engine):
        assert "not a published model" in refusal("plan", f"model={folder}")


def test_a_large_file_changed_in_place_with_its_time_put_back(tmp_path, monkeypatch):
    from pipeline.store import digests

    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    (path := tmp_path / "large").write_bytes(bytes(9 * 2**20))
    before = digests.file_digest(path)
    shutil.copy2(path, tmp_path / "times")
    flip_a_bit(path)
    shutil.copystat(tmp_path / "times", path)
    assert digests.file_digest(path) != before


def test_a_build_that_dies_is_never_reused(llama):
    script = (
        "import os, sys, pipeline, pipeline.backends.numba.builder as builder;"
        "builder._RankWriter.write = lambda *_: os._exit(9); pipeline.run(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, llama.override]).returncode == 9
    assert list(Path("outputs/cache").rglob("weights.bin"))
    assert [stage.status for stage in build(llama).stages.values()][:2] == ["cached", "done"]
    assert len(list(Path("outputs/cache").rglob("weights.bin"))) == 1


def test_a_deleted_checkpoint_is_not_needed_while_its_engine_is_cached(llama):
    shutil.rmtree(build(llama).stages["convert"].path)
    assert actions(pipeline.plan([llama.override])) == ("skip", "reuse")
    assert pipeline.run([llama.override], until="convert").stages["convert"].status == "done"


@pytest.mark.long
def test_limits_that_are_built_in_rebuild_an_engine_and_bind_a_given_one(refusal, llama):
    engine = build(llama, "backend=onnxruntime").stages["build"].path
    changes = {
        "limits.max_batch_size=2": "limits.max_batch_size (8 → 2) changed",
        "generation.num_beams=2": "limits.max_beam_width (1 → 2) changed",
    }
    for change, named in changes.items():
        plan = pipeline.plan([llama.override, "backend=onnxruntime", change])
        assert (actions(plan), plan.stages["build"].reason) == (REBUILT, named)
    assert "the engine's limits.max_beam_width=1" in refusal(f"engine={engine}", "generation.num_beams=5")


def test_an_engine_can_move_and_is_then_the_source_of_truth(cli, refusal, own_llama, llama, family):
    made = build(own_llama, "parallel=tp2", "limits.max_beam_width=4").stages["build"]
    shutil.move(made.path, "moved")
    shutil.rmtree("outputs")
    shutil.rmtree(own_llama.path)
    files = {path: path.stat().st_mtime_ns for path in Path("moved").rglob("*")}

    outcome = cli("engine=moved", "generation.num_beams=2", "generation.max_new_tokens=6", "parallel.tp=2")
    assert (outcome.statuses, outcome.result["world_size"]) == (["skipped", "skipped", "done", "done"], 2)
    assert outcome.result["stages"]["build"]["key"] == made.key
    assert "no longer at" in outcome.result["skipped_checks"]["parity"]
    for row in outcome.rows:
        assert tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], 6, num_beams=2)
    assert {path: path.stat().st_mtime_ns for path in Path("moved").rglob("*")} == files

    assert "built with parallel.tp=2" in refusal("engine=moved", "parallel=tp1")
    assert "built with dtype.compute=float32" in refusal("engine=moved", "dtype=fp16")
    assert pipeline.plan(["engine=moved", "generation.num_beams=5"]).engine.limits.max_beam_width == 5
    assert "is not the model" in refusal("engine=moved", family("mistral").override)
    assert pipeline.plan(["engine=moved", llama.override]).evaluation.parity
    assert "tp 2 × pp 1" in cli("inspect", "moved").out
    assert json.loads(cli("inspect", "moved", "--json").out)["key"] == made.key


def test_an_artifact_from_a_later_release_says_so(refusal, llama):
    folder = Path(build(llama).stages["build"].path)
    tiny.edit_json(folder / "manifest.json", format_version=99)
    assert "format version is 99" in refusal(f"engine={folder}")


def test_weights_that_an_engine_shares_with_its_checkpoint_count_once(cli, llama):
    stages = build(llama, "backend=torch", "hardware=cpu").stages
    folders = [Path(stages[name].path) for name in ("convert", "build")]
    listed = subprocess.run(["du", "--bytes", "--total", "--summarize", *folders], capture_output=True, check=True)
    on_disk = int(listed.stdout.split()[-2])  # with the folders' own entries, which are small beside the weights

    cli("cache", "prune", "--max-size", f"{on_disk}B")
    assert [folder.exists() for folder in folders] == [True, True]
    # Removing either one frees next to nothing.
    cli("cache", "prune", "--max-size", f"{on_disk * 3 // 4}B")
    assert [folder.exists() for folder in folders] == [False, False]
