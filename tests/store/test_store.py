"""The cache and the records under stress: rivals, full disks, read-only folders, and runs that are continued."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import pipeline
from pipeline.api.replay import resume
from pipeline.spec.artifacts import Source
from pipeline.store.cache import CacheEntry, remove_unfinished_builds
from tests import faults, tiny
from tests.conftest import command
from tests.hosts import need, wait_for
from tests.launch.test_supervision import right_tokens, rows_so_far


def test_rivals_build_once_and_the_waiter_says_for_whom(llama):
    class Holder(pipeline.api.Observer):
        """Holds each lock until the other run has found it held."""

        rival = None

        def doing(self, activity):
            if activity == "writing each rank's tensors":
                line = [sys.executable, "-m", "pipeline", "build", llama.override]
                self.rival = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
                self.said = next(line for line in self.rival.stdout if "waiting" in line)

    first = pipeline.run([llama.override], until="build", observer=(holder := Holder()))
    holder.rival.communicate(timeout=120)
    key = first.stages["convert"].key
    assert re.search(rf"waiting for process {os.getpid()} on \S+, which is making checkpoint {key}", holder.said)
    results = [json.loads(file.read_text())["stages"] for file in Path("outputs/runs").glob("*/result.json")]
    for stage in ("convert", "build"):
        assert sorted(result[stage]["status"] for result in results) == ["cached", "done"]


def test_leftovers_are_cleared_but_not_from_under_a_live_maker(tmp_path):
    (dead := tmp_path / "tmp/engine-0123456789abcdef/abcd").mkdir(parents=True)
    entry, cleared = CacheEntry(tmp_path, "engine", {"a": 1}), threading.Event()

    def make(folder):
        (folder / "weights").write_text("whole")
        cleared.wait(60)

    (maker := threading.Thread(target=entry.build_if_missing, args=(make, Source("m"), print))).start()
    wait_for(lambda: list(tmp_path.glob("tmp/*/*/weights")))
    remove_unfinished_builds(tmp_path)
    cleared.set()
    maker.join()
    assert (dead.parent.exists(), entry.find_damage()) == (False, None)


@contextmanager
def small_disk(folder, kib):
    """Gives a function that mounts it again with other options."""
    Path(folder).mkdir(parents=True)
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kib}k", "tmpfs", folder], capture_output=True)
    need(mounted.returncode == 0, "root, to mount a small disk")
    try:
        yield lambda options: subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_the_plan_knows_that_the_disk_is_too_small(cli, refusal, llama):
    with small_disk("cache", 1000) as remount:
        said = refusal(llama.override, "cache_dir=cache")
        assert re.search(r"needs 2 MiB of disk \(\d+ KiB for the checkpoint, \d+ KiB for the engine\)", said)
        assert "has 1,000 KiB free" in said
        remount("size=2400k")
        cli("build", llama.override, "cache_dir=cache")
        assert shutil.disk_usage("cache").used > 1000 * 1024


@pytest.mark.parametrize("batch", [1, 64])  # the experts are held in 4 bits, and then in 8
def test_no_more_disk_is_asked_for_than_an_engines_weights_take(refusal, monkeypatch, batch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    asked = ["model=gpt_oss_20b", "model.weights=random", "backend.library=rtx", "hardware=l4", "cache_dir=cache"]
    asked += [f"limits.max_batch_size={batch}", "limits.max_seq_len=512", "hardware.memory_gib=48"]
    with small_disk("cache", 1000):
        needed = float(re.search(r"([\d.]+) GiB for the engine", refusal("build", *asked))[1]) * 2**30
        (rank,) = pipeline.plan(asked).ranks
    assert 0.6 * rank.memory.weights < needed <= rank.memory.weights


@pytest.mark.parametrize("stage", ["convert", "build", "run"])
def test_a_disk_that_fills_up_is_named_and_loses_nothing(llama, stage):
    class Hog(pipeline.api.Observer):
        def doing(self, activity):
            if activity.startswith({"convert": "writing", "build": "building", "run": "generating"}[stage]):
                Path("outputs/hog").write_bytes(bytes(shutil.disk_usage("outputs").free))

    with small_disk("outputs", 8000):
        with pytest.raises(pipeline.Failed, match=f"^{stage} stopped at .*outputs.*: No space left on device"):
            pipeline.run([llama.override, "generation.max_new_tokens=3"], until="run", observer=Hog())
        assert not list(Path("outputs/cache/tmp").iterdir())
        Path("outputs/hog").unlink()
        run = resume("outputs/latest")
        assert run.stages["convert"].status == ("done" if stage == "convert" else "cached")
        assert [row.token_ids for row in run.generations] == [llama.generate(p.token_ids, 3) for p in run.plan.prompts]


def test_a_read_only_cache_serves_what_it_has_and_refuses_the_rest(cli, refusal, llama):
    words = (llama.override, "cache_dir=cache", "generation.max_new_tokens=2")
    with small_disk("cache", 8000) as remount:
        cli("build", *words)
        Path("cache/tmp/engine-0123456789abcdef").mkdir()
        remount("ro")
        assert cli("run", *words).statuses[:3] == ["cached", "cached", "done"]
        assert "cannot be written to. Give another cache_dir" in refusal("run", *words, "dtype=int8")


class Interrupter(pipeline.api.Observer):
    def progress(self, done, total):
        if total == 12 and done == 5:
            raise KeyboardInterrupt


@pytest.fixture
def interrupted(own_llama):
    Path("prompts.txt").write_text("\n".join(f"{prompt} {n}" for n in range(3) for prompt in tiny.PROMPTS))
    asked = [own_llama.override, "prompts.file=prompts.txt", "generation.max_new_tokens=4", "evaluate=speed"]
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(asked, observer=Interrupter())
    Path("prompts.txt").unlink()
    return Path("outputs/latest/generations.partial.jsonl")


def test_resume_keeps_whole_rows_and_generates_the_rest(cli, llama, interrupted):
    first, *others = rows_so_far()
    marked = json.dumps(json.loads(first) | {"text": "kept"})
    interrupted.write_text("\n".join([marked, "\0\0", *others[:-1], others[-1][:30]]))
    outcome = cli("resume", "outputs/latest")
    assert "with 4 of 12 kept" in outcome.out
    assert [row["index"] for row in outcome.rows] == list(range(12))
    assert outcome.rows[json.loads(first)["index"]]["text"] == "kept"
    right_tokens(outcome.rows, llama, 4)
    assert (outcome.result["status"], interrupted.exists()) == ("ok", False)


def test_resume_does_not_mix_the_rows_of_two_models(refusal, own_llama, interrupted):
    before = interrupted.read_text()
    tiny.native(own_llama.path, "llama", seed=1)
    assert "the model changed since its first rows" in refusal("resume", "outputs/latest")
    assert interrupted.read_text() == before


def test_a_run_that_is_still_going_cannot_be_resumed(llama):
    class Meddler(pipeline.api.Observer):
        def started(self, stage):
            self.said = command("resume", "outputs/latest", code=2).err

    assert pipeline.run([llama.override], until="convert", observer=(meddler := Meddler())).status == "ok"
    assert f"is still running, in process {os.getpid()}" in meddler.said


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(llama):
    bench = faults.Bench(llama)
    assert sum(map(bench.run, faults.trials(len(faults.MOMENTS), seed=1))) >= 4
