"""A preloading rank is used only if it has the planned engine, and is never left behind."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pipeline.launch.preload import PRELOAD_FLAG
from tests import tiny
from tests.hosts import alive, wait_for
from tests.launch.test_supervision import right_tokens

SHORT = "generation.max_new_tokens=4"


def was_preloaded():
    return "preloaded" in Path("outputs/latest/logs/rank0.log").read_text()


def waiting_ranks(driver):
    return [child for child in driver.children() if alive(child) and PRELOAD_FLAG in child.cmdline()]


def test_the_run_after_a_build_is_preloaded_whatever_its_prompt(cli, llama):
    cli("build", llama.override)
    right_tokens(cli("run", llama.override, "prompts.text=Something new", SHORT).rows, llama, 4)
    assert was_preloaded()
    cli("run", llama.override, "generation.max_new_tokens=-1", code=2)
    assert not waiting_ranks(psutil.Process())


@pytest.mark.long
def test_the_same_words_for_another_engine_or_environment_start_afresh(cli, llama, tmp_path, monkeypatch):
    Path("recipes").mkdir()
    (recipe := Path("recipes/mine.yaml")).write_text(f"model: {llama.path}")
    other = tiny.EVERY_FAMILY["gpt2"](tmp_path / "other")
    cli("build", other.override)
    cli("build", "recipe=mine")
    recipe.write_text(f"model: {other.path}")
    for expected in (False, True):
        right_tokens(cli("run", "recipe=mine", SHORT).rows, other, 4)
        assert was_preloaded() == expected

    for _ in range(2):  # the Plan is the same the second time, but the variable is set only once it is composed
        cli("run", other.override, SHORT, "+hydra.job.env_set.MINE=x")
    assert not was_preloaded()


@pytest.mark.long
def test_a_damaged_engine_that_was_preloaded_is_not_used(cli, llama):
    engine = Path(cli("build", llama.override).result["stages"]["build"]["path"])
    weights = max(engine.glob("rank0/*"), key=lambda file: file.stat().st_size)
    weights.write_bytes(bytes(weights.stat().st_size))
    right_tokens(cli("run", llama.override, SHORT).rows, llama, 4)
    assert not was_preloaded()


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_is_ended_while_planning_leaves_nothing(cli, llama, ending):
    cli("build", llama.override)
    before = sorted(Path().rglob("*"))
    line = [sys.executable, "-m", "pipeline", "run", llama.override, "prompts.file=-"]  # so it never gets further
    with psutil.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as driver:
        (rank,) = wait_for(lambda: waiting_ranks(driver))
        wait_for(lambda: b"loaded" in Path(f"/proc/{rank.pid}/fd/1").read_bytes())
        driver.send_signal(ending)
        assert driver.wait(60) in (128 + ending, -ending)  # a shell shows both alike
    wait_for(lambda: not alive(rank), seconds=30)
    assert sorted(Path().rglob("*")) == before
