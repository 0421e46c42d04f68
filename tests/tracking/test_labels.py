"""Names, tags and the git commit: in the record, in reports, and in `pipeline runs`."""

import csv
import json
import logging
import shutil
import subprocess
from pathlib import Path

import pytest

import pipeline
from pipeline.api.sweeps import sweep
from pipeline.config import documents
from pipeline.config.compose import compose
from pipeline.config.sweeps import expand_sweep
from pipeline.system.git import git_state
from tests.problems import only_problem

TAGS = {"version": "1.10", "ok": "no", "note": "a, b: ${c} [d] <e>", "formula": "=1+1", "a.b": "007", "empty": ""}
TYPED = [f"tags.{key}={value}" for key, value in TAGS.items()]


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    """An output folder with a run, and then a sweep whose second point is refused."""
    output = tmp_path_factory.mktemp("labelled")
    asked = [llama.override, f"output_dir={output}", "generation.max_new_tokens=2"]
    run = pipeline.run([*asked, "name=first try", *TYPED], until="run")
    return output, run, sweep([*asked, "parallel.tp=1,99", "name=layouts", "tags.team=search"], until="convert")


def listed(cli, *words):
    return json.loads(cli("runs", "--json", *words).out)


def test_tags_stay_text_wherever_they_are_given(made, refusal):
    run = made[1]
    result = json.loads((run.path / "result.json").read_text())
    assert (result["name"], result["tags"]) == ("first try", TAGS)
    assert compose([f"recipe={run.path}/config.yaml"]).settings.tags == TAGS
    assert expand_sweep(TYPED).axes == {}
    assert documents.read_value("tags", documents.parse("{v: 1.10, ok: no}")) == {"v": "1.10", "ok": "no"}
    assert "a number goes in quotes" in refusal("plan", "tags={version:1.10}")


def test_runs_are_listed_newest_first_and_filtered(cli, refused, made):
    output, run, swept = made
    where, points = f"output_dir={output}", [str(row.path) for row in reversed(swept.rows)]

    def folders(*filters):
        return [each["run_dir"] for each in listed(cli, where, *filters)]

    every = listed(cli, where)
    assert {each["run_dir"]: each["sweep_dir"] for each in every} == {str(run.path): None} | dict.fromkeys(
        points, str(swept.path)
    )
    assert every[-1]["run_dir"] == str(run.path)
    assert sorted(folders("tags.team=search")) == sorted(folders("name=lay*")) == sorted(points)
    assert folders(*TYPED) == folders("~tags.team") == folders("name=first try") == [str(run.path)]
    assert folders("tags.version=1.1") == folders("name=layouts", "tags.ok=no") == []
    shown = cli("runs", where).out
    assert all(text in shown for text in ("first try", "version=1.10", "parallel.tp=99", "refused", "3 runs in"))
    only_problem(refused("runs", "dtype=int8"), subject="dtype")
    assert cli("runs").out == "0 runs in outputs.\n"


def test_links_are_followed_and_a_damaged_record_hides_no_other(cli, made):
    runs = Path("outputs/runs")
    for name, folder in (("linked", "elsewhere"), ("twice", "elsewhere"), ("torn", "torn"), ("killed", "killed")):
        shutil.copytree(made[1].path, folder, dirs_exist_ok=True)
        runs.mkdir(parents=True, exist_ok=True)
        (runs / name).symlink_to(Path(folder).absolute())
    (runs / "dangling").symlink_to("gone")
    (runs / ".DS_Store").touch()
    Path("torn/result.json").write_text("{")
    Path("killed/result.json").unlink()
    found = {Path(each["run_dir"]).name: (each["status"], each["name"]) for each in listed(cli)}
    assert found == {"elsewhere": ("ok", "first try"), "torn": ("damaged", None), "killed": ("unfinished", "first try")}
    assert "result.json cannot be read" in cli("runs").out


def test_a_report_shows_them_and_a_replay_does_not_differ_by_them(cli, made):
    run = made[1]
    outcome = cli("replay", run.path, "name=again", "tags.ok=yes", "--json")
    assert json.loads(outcome.out)["differences"] == {}
    assert (outcome.statuses[:2], outcome.result["tags"]) == (["cached", "cached"], TAGS | {"ok": "yes"})

    outcome = cli("report", run.path, "outputs/latest", "--json")
    told = json.loads(outcome.out)
    assert [each["name"] for each in told["runs"]] == ["first try", "again"]
    assert "first try (#1) · again (#2)" in outcome.err
    assert "What differs" not in outcome.err
    with Path(told["path"], "summary.csv").open() as file:
        first = next(csv.DictReader(file))
    assert (first["name"], first["tags.version"], first["tags.formula"]) == ("first try", "1.10", "'=1+1")
    assert "[d] &lt;e&gt;" in Path(told["path"], "report.html").read_text()
    assert r"| tags.note | a, b: \${c} \[d\] \<e\> |" in Path(told["path"], "summary.md").read_text()


def git(*words):
    who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *who, *words], check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize("output_dir", ["outputs", "."])
def test_the_commit_is_recorded_and_only_the_users_changes_make_it_dirty(llama, monkeypatch, output_dir):
    def state():
        return pipeline.run([llama.override, f"output_dir={output_dir}"], until="convert").result.git

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    assert state() is None
    git("init")
    assert state() is None  # no commit yet
    Path("my notes é.txt").write_text("one")
    git("add", "--all")  # outputs too, so the next run moves a tracked `latest`
    git("commit", "-m", "All of it")
    clean = state()
    assert git("status", "--porcelain", "--untracked-files=no")
    assert (clean.commit, clean.dirty) == (git("rev-parse", "HEAD"), False)
    Path("my notes é.txt").write_text("two")
    assert state().dirty
    monkeypatch.setenv("PATH", "")
    assert git_state([]) is None


def test_the_library_logs_and_prints_nothing(llama, caplog, capfd):
    asked = [llama.override, "evaluate=none", "generation.max_new_tokens=2", "generation.top_k=3"]
    capfd.readouterr()
    with caplog.at_level(logging.INFO, "pipeline"):
        run = pipeline.run(asked)
    assert capfd.readouterr() == ("", "")
    said = [message.removeprefix(f"{run.path.name}: ") for message in caplog.messages]
    assert [line.partition(" in ")[0] for line in said[-4:]] == ["convert: done", "build: done", "run: done", "ok"]
    assert run.plan.notes[0] in said
