"""Only what we made is removed, all that we made can be, and nothing is held for longer than it is used."""

import gc
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

import pipeline
from pipeline.store.locks import hold_leases
from tests import tiny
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
    digits = "1798881501123456"  # a time in microseconds looks like a key
    kept += plant("logs", f"job_{digits}.log", f"train-{'3ceb6e6a' * 5}.log", f"{digits}-rank0.log")
    kept += plant(".", f"timings/{digits}", f"checkpoints/{digits}/model.pt", f"engines/{digits}/manifest.json")
    cli("build", llama.override, "cache_dir=.", "output_dir=.")
    assert "Removed 2 artifacts" in cli("cache", "prune", "--max-size=0", "cache_dir=.").out
    assert [file.read_text() for file in kept] == ["mine"] * len(kept)


def test_pruning_to_nothing_leaves_nothing(cli, llama):
    cli(llama.override, "evaluate=accuracy", "evaluate.max_prompts=1", "generation.max_new_tokens=2")
    key = "0123456789abcdef"
    plant("outputs/cache", f"logs/{key}-rank0.log", f"timings/{key}", f"tmp/engine-{key}/a/half")
    with hold_leases([Path("outputs/cache/engines", key), Path("outputs/cache/timings", key)]):
        pass  # as the build that wrote them did
    listed = json.loads(cli("cache", "list", "--json").out)
    assert sorted(item["kind"] for item in listed) == ["checkpoint", "engine", "log", "reference", "timing"]
    cli("cache", "prune", "--max-size=0")
    assert [file for file in Path("outputs/cache").rglob("*") if file.is_file() and file.stat().st_size] == []


def prune_all(cli):
    return sorted(item["kind"] for item in json.loads(cli("cache", "prune", "--max-size=0", "--json").out))


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: tiny.native(path, "llama", seed=1),
        lambda path: tiny.edit_json(path / "config.json", rms_norm_eps=0.1),
        lambda path: tiny.save_tokenizer(path, chat_template=tiny.TEMPLATE),
        shutil.rmtree,
    ],
    ids=["weights", "config", "tokenizer", "gone"],
)
def test_the_only_copy_of_a_records_model_is_kept_until_the_record_goes(cli, own_llama, harm):
    result = cli("build", own_llama.override, "output_dir=elsewhere", "cache_dir=outputs/cache", "--json").out
    engine = Path(json.loads(result)["stages"]["build"]["path"])
    harm(own_llama.path)
    assert (prune_all(cli), engine.is_dir()) == (["checkpoint"], True)
    shutil.move("elsewhere/runs", "outputs/runs")  # where the cache was not told of it
    assert (prune_all(cli), engine.is_dir()) == ([], True)
    shutil.rmtree("outputs/runs")
    assert (prune_all(cli), engine.is_dir()) == (["engine"], False)


@pytest.mark.parametrize("content", ["{", '{"format_version": 99}'], ids=["damaged", "newer"])
def test_an_engine_is_kept_for_a_record_that_cannot_be_read(cli, llama, content):
    cli("build", llama.override)
    Path("outputs/latest/plan.json").write_text(content)
    assert prune_all(cli) == ["checkpoint"]


def test_a_draft_is_kept_only_if_its_own_model_has_changed(cli, llama, own_llama):
    tiny.native(own_llama.path, "llama", seed=1)
    asked = ["build", llama.override, "speculate=draft", f"speculate.model={own_llama.path}"]
    cli(*asked)
    assert prune_all(cli).count("engine") == 2
    cli(*asked)
    draft = json.loads(Path("outputs/latest/plan.json").read_text())["speculation"]["draft"]["stages"]["build"]["path"]
    tiny.native(own_llama.path, "llama", seed=2)
    assert (prune_all(cli).count("engine"), Path(draft).is_dir()) == (1, True)


def test_a_read_only_cache_is_listed_but_not_pruned(cli, refusal, llama):
    with small_disk("cache", 4000) as remount:
        cli("build", llama.override, "cache_dir=cache")
        shutil.rmtree("cache/locks")
        remount("ro")
        asked = ["cache", "prune", "--max-size=0", "cache_dir=cache"]
        assert "cannot be written to" in refusal(*asked)
        assert len(json.loads(cli(*asked, "--dry-run", "--json").out)) == 2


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
