"""Only what we made is removed, all that we made can be, and nothing is held for longer than it is used."""

import gc
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

import pipeline
from tests.store.test_store import interrupted, small_disk

__all__ = ["interrupted"]


def plant(folder, *names):
    files = [Path(folder, name) for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    return files


def test_resume_removes_its_own_scratch_and_nothing_of_the_users(cli, interrupted):
    theirs = (".git/HEAD", ".ipynb_checkpoints/a", ".logits-of-mine/a", ".notes.aside", "logs/mine.log")
    kept = plant(interrupted.parent, *theirs)
    ours = plant(interrupted.parent, ".logits-a1b2_c3d/prefill0.npy", ".plan.json.0123abcd.aside")
    cli("resume", "outputs/latest")
    assert [file.read_text() for file in kept] == ["mine"] * len(kept)
    assert not any(file.exists() for file in ours)


def test_a_run_and_a_prune_spare_the_users_files_in_folders_that_they_share(cli, llama):
    kept = plant(".", "tmp/draft/a", "tmp/engine-notes/a", "engines/v8/a", "logs/today.log", "timings/a", "latest")
    cli("build", llama.override, "cache_dir=.", "output_dir=.")
    assert "Removed 2 artifacts" in cli("cache", "prune", "--max-size=0", "cache_dir=.").out
    assert [file.read_text() for file in kept] == ["mine"] * len(kept)


def test_pruning_to_nothing_leaves_nothing(cli, llama):
    cli(llama.override, "evaluate=accuracy", "evaluate.max_prompts=1", "generation.max_new_tokens=2")
    key = "0123456789abcdef"
    plant("outputs/cache", f"logs/{key}-rank0.log", f"timings/{key}", f"tmp/engine-{key}/a/half")
    listed = json.loads(cli("cache", "list", "--json").out)
    assert sorted(item["kind"] for item in listed) == ["checkpoint", "engine", "log", "reference", "timing"]
    cli("cache", "prune", "--max-size=0")
    assert [file for file in Path("outputs/cache").rglob("*") if file.is_file() and file.stat().st_size] == []


def test_a_folder_that_is_named_like_an_override_is_an_operand(cli, llama):
    cli("run", llama.override, "generation.max_new_tokens=2")
    for name in ("lr=0.1", "dtype=int8"):
        shutil.copytree("outputs/latest", name)
    assert json.loads(cli("replay", "lr=0.1", "--json").out)["same_tokens"] is True
    assert "dtype.weights" in json.loads(cli("replay", "lr=0.1", "dtype=int8", "--json").out)["differences"]
    runs = json.loads(cli("report", "lr=0.1", "outputs/latest", "dtype=int8", "--json").out)["runs"]
    assert [Path(runs[place]["run_dir"]).name for place in (0, 2)] == ["lr=0.1", "dtype=int8"]


@pytest.mark.parametrize(("stage", "activity"), [("run", "generating"), ("evaluate", "scoring with the engine")])
def test_the_folder_that_is_full_is_the_one_named(llama, stage, activity):
    class Hog(pipeline.api.Observer):
        def doing(self, now):
            if now == activity:
                Path("outputs/hog").write_bytes(bytes(shutil.disk_usage("outputs").free))

    words = [llama.override, "cache_dir=elsewhere", "generation.max_new_tokens=2", "evaluate=accuracy"]
    full = rf"^{stage} stopped at \S+/outputs/runs/\S+: No space left"
    with small_disk("outputs", 2000), pytest.raises(pipeline.Failed, match=full):
        pipeline.run(words, observer=Hog())


@pytest.mark.parametrize("starts", [True, False])
def test_loading_again_and_again_leaks_no_descriptor(llama, monkeypatch, starts):
    counts, engines = [], []
    if not starts:
        monkeypatch.setattr("sys.executable", "/no/python")
    gc.disable()  # or a collection could hide a leak
    try:
        for _ in range(3):
            with nullcontext() if starts else pytest.raises(pipeline.Failed), pipeline.load([llama.override]) as engine:
                engines.append(engine)
            counts.append(psutil.Process().num_fds())
    finally:
        gc.enable()
    assert counts[2] == counts[1] == counts[0]
