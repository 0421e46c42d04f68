"""Listing and pruning the cache, and shell completion."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pipeline
from tests.config.test_config import write
from tests.problems import only_problem, problems_of

DAY = 86400


def listed(cli):
    return {item["key"]: item for item in json.loads(cli("cache", "list", "--json").out)}


@pytest.fixture
def aged(cli, llama):
    """The keys of a checkpoint and of an int8 and a float32 engine, last used 1, 10 and 40 days ago."""
    stages = [cli("build", llama.override, f"dtype={dtype}").result["stages"] for dtype in ("int8", "float32")]
    keys = [stages[0]["convert"]["key"], stages[0]["build"]["key"], stages[1]["build"]["key"]]
    for key, days in zip(keys, (1, 10, 40), strict=True):
        for path in Path("outputs/cache").glob(f"*/*{key}*"):
            os.utime(path, (time.time() - days * DAY,) * 2)
    return keys


def test_the_list_says_what_is_there(cli, llama, aged):
    for item in listed(cli).values():
        assert item["bytes"] == sum(len(f.read_bytes()) for f in Path(item["path"]).rglob("*") if f.is_file())
    (Path(listed(cli)[aged[2]]["path"]) / "manifest.json").write_text("{")
    lines = cli("cache", "list").out.splitlines()
    assert [line.split()[1] for line in lines[:3]] == aged
    assert ["10 days ago" in lines[1], "int8" in lines[1], "damaged" in lines[2]] == [True] * 3
    assert "holds 0 artifacts" in cli("cache", "list", "cache_dir=none").out
    assert not Path("none").exists()
    cli("build", llama.override, "backend=onnxruntime", "generation.num_beams=2")
    assert cli("cache", "list").out.count("beams 2") == 1


def test_by_age_and_a_run_counts_as_use(cli, llama, aged):
    assert "Would remove 2 artifacts" in cli("cache", "prune", "--older-than", "1 week", "--dry-run").out
    assert list(listed(cli)) == aged
    cli("build", llama.override)
    cli("cache", "prune", "--older-than=7d")
    assert set(listed(cli)) == {aged[0], aged[2]}
    assert cli("build", llama.override, "dtype=int8").statuses[:2] == ["cached", "done"]


def test_by_size_the_least_recently_used_go_first(cli, aged):
    fits = sum(listed(cli)[key]["bytes"] for key in aged[:2])
    cli("cache", "prune", "--max-size", f"{fits}B")
    assert list(listed(cli)) == aged[:2]
    cli("cache", "prune", "--max-size", f"{fits - 1}B")
    assert list(listed(cli)) == aged[:1]


def test_what_a_live_run_uses_stays(cli, aged):
    Path("link").symlink_to(listed(cli)[aged[1]]["path"])
    with pipeline.load(["engine=link"]) as engine:
        assert "kept: in use" in cli("cache", "prune", "--max-size", "0").out
        assert [(key, item["in_use"]) for key, item in listed(cli).items()] == [(aged[1], True)]
        assert engine.generate("Hello", max_new_tokens=1)[0].token_ids
        # As from an empty cell of a table.
        assert "2 of 2" in only_problem(problems_of(engine.generate, ["Hello", None])).sentence()
    cli("cache", "prune", "--older-than", "0")
    assert listed(cli) == {}


def test_only_artifacts_are_removed(cli):
    for name in ("mine/checkpoints/epoch-3/weights", "mine/notes.txt", "mine/engines/0123456789abcdef"):
        write(name, "precious")
    Path("mine/checkpoints/0123456789abcdef").symlink_to("epoch-3")
    before = sorted(Path("mine").rglob("*"))
    cli("cache", "prune", "--max-size", "0", "cache_dir=mine")
    assert sorted(Path("mine").rglob("*")) == before


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["prune"], {"subject": "`pipeline cache prune`"}),
        (["prune", "--older-than", "30"], {"subject": "--older-than 30"}),
        (["prune", "--older-than", "1M"], {"subject": "--older-than 1M"}),
        (["prune", "--max-size", "1,5GB"], {"subject": "--max-size 1,5GB"}),
        (["prune", "--max-size", "0", "model=gpt2"], {"subject": "model"}),
        (["list", "--max-size", "0"], {"subject": "--max-size"}),
        (["clean"], {"subject": "`pipeline cache clean`"}),
        ([], {"subject": "`pipeline cache`"}),
    ],
)
def test_an_unclear_request_removes_nothing(refused, words, expected):
    only_problem(refused("cache", *words), **expected)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pipeline rep", ["replay", "report"]),
        ("pipeline plan par", ["parallel.", "parallel="]),
        ("pipeline parallel.", ["parallel.dp=", "parallel.ep=", "parallel.pp=", "parallel.tp="]),
        ("pipeline -m dtype=float32,int", ["dtype=float32,int4", "dtype=float32,int8"]),
        ("pipeline prompts.overflow=k", ["prompts.overflow=keep_end", "prompts.overflow=keep_start"]),
        ("pipeline prompts.chat=", ["prompts.chat=auto", "prompts.chat=false", "prompts.chat=true"]),
        ("pipeline --config-dir more limits=m", ["limits=mine", "limits=more"]),
        ("pipeline recipe=ch", ["recipe=chatglm2_triton", "recipe=choose"]),
        ("pipeline cache ", ["list", "prune"]),
        ("pipeline --fa", ["--fail-fast"]),
        ("pipeline prompts.file=", []),
        ("pipeline replay ", []),
    ],
)
def test_completion(cli, line, words):
    for name in ("conf/limits/mine.yaml", "more/limits/more.yaml", "conf/limits/m$(touch x).yaml"):
        write(name, "")
    assert cli(f"--complete={line}").out.splitlines() == words


def test_completion_in_bash(cli):
    write("pipeline", f'#!/bin/sh\nexec "{sys.executable}" -m pipeline "$@"\n')
    Path("pipeline").chmod(0o755)
    ask = 'COMP_LINE="pipeline parallel=tp2 x" COMP_POINT=21; _pipeline ./pipeline; echo "${COMPREPLY[@]}"'
    script = f"{cli('completion', 'bash').out}COMP_WORDBREAKS=' ='; {ask}"
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "tp2 tp2pp2\n"
