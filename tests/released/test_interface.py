"""All that each release offered is still offered. More may be."""

import json
import signal
from itertools import zip_longest
from pathlib import Path

import pytest

import pipeline
from tests import servers
from tests.released.golden import (
    answer_fields,
    documented_names,
    fields,
    kind_of,
    named,
    parameters,
    pinned,
    read,
    results,
    rows,
)

# The names within these are data, which depends on the model and the installation.
OPEN = ("launch.env.", "choices[].logprobs.top_logprobs[].")


@pytest.fixture
def offered(release):
    return pinned(release, "interface.json")


def settings(cli, *words):
    """By the release's dotted keys."""
    flat = {}
    for section, value in json.loads(cli("--cfg", "job", "--json", *words).out).items():
        flat |= {f"{section}.{key}": each for key, each in value.items()} if type(value) is dict else {section: value}
    return flat


def in_rounds(choices):
    """Each key's first choice, then each one's second, and so on, since composing once a choice would be slow."""
    absent = object()
    for values in zip_longest(*choices.values(), fillvalue=absent):
        yield {key: value for key, value in zip(choices, values, strict=True) if value is not absent}


def lost(then, today):
    return {field for field in then if field not in today and not field.startswith(OPEN)}


def missing(offered, name, value):
    return lost(offered["fields"][name], fields(value))


def test_commands(cli, offered):
    assert set(cli("--complete=pipeline ").out.split()) >= set(offered["commands"])
    for name in sorted(set(offered["commands"]) - {"import"}):  # whose flags are those of the imported program
        assert "max_batch_size" in cli(name, "--cfg", "job").out


def test_each_flag_is_known(cli, offered):
    Path("job").mkdir()  # one word then suits every flag
    for flag, takes_value in offered["flags"].items():
        words = [flag, "job"] if takes_value else [flag]
        assert cli(*words, "--version").err == "", flag


def test_flags_go_with_their_commands(cli, golden):
    for name in ("plan", "convert", "build", "run", "evaluate"):
        assert "tp: 2" in cli(name, "-m", "--fail-fast", "parallel=tp1,tp2", "--cfg", "job").out
    assert json.loads(cli("resume", golden / "sweep/latest", "--fail-fast", "--json").out)["best"]

    Path("mine/parallel").mkdir(parents=True)
    Path("mine/parallel/tp3.yaml").write_text("tp: 3")
    shown = cli("-c", "job", "-p", "parallel", "--resolve", "-cd", "mine", "parallel=tp3", "--json").out
    assert json.loads(shown)["parallel"]["tp"] == 3

    rules = ["--older-than", "30d", "--max-size", "0", "--dry-run", "--json"]
    doomed = json.loads(cli("cache", "prune", f"cache_dir={golden}/cache", *rules).out)
    assert {Path(each["path"]).exists() for each in doomed} == {True}
    for shell in ("bash", "zsh"):
        assert "_pipeline" in cli("completion", shell).out


def test_settings_keep_their_defaults(cli, offered):
    today = settings(cli)
    assert {key: today.get(key, "no such key") for key in offered["settings"]} == {
        key: setting["default"] for key, setting in offered["settings"].items()
    }


def test_settings_accept_what_they_did(cli, offered):
    for chosen in in_rounds({key: setting["accepts"] for key, setting in offered["settings"].items()}):
        today = settings(cli, *(f"{key}={json.dumps(value).strip(chr(34))}" for key, value in chosen.items()))
        assert {key: today[key] for key in chosen} == chosen


def test_presets_and_recipes(cli, offered):
    for group, names in offered["presets"].items():
        assert set(cli(f"--complete=pipeline {group}=").out.split()) >= {f"{group}={name}" for name in names}
    for chosen in in_rounds(offered["presets"]):
        assert "max_batch_size" in cli("--cfg", "job", *map("=".join, chosen.items())).out


def test_exit_codes(cli, machine, golden, monkeypatch, offered):
    """That of an interruption is checked with the server."""
    codes = offered["exit_codes"]
    usual = f"recipe={golden}/usual.yaml"
    assert cli("plan", usual, code=codes["ok"]).out
    assert cli("plan", usual, "parallel.tp=99", code=codes["refused"]).err.startswith("Refused: ")
    assert cli("report", golden / "sweep/latest", "select.max.kl=-1", code=codes["below_threshold"]).out
    machine("l4")
    monkeypatch.setenv("STANDIN_BUILD", "die")
    assert "Failed: " in cli("build", usual, "backend=tensorrt", "hardware=auto", code=codes["failed"]).err


def test_the_server_answers_each_route_until_it_is_interrupted(golden, offered):
    with servers.serving(golden / "sweep/latest/001") as server:
        assert missing(offered, "serve", server.where) == set()
        for route, then in offered["routes"].items():
            assert lost(then["fields"], answer_fields(server.root, route, then["body"])) == set(), route
        server.driver.send_signal(signal.SIGINT)
        assert server.driver.wait(120) == offered["exit_codes"]["interrupted"]


def test_json_keeps_its_fields(cli, golden, finished, offered):
    asked = [f"recipe={golden}/usual.yaml", "parallel=tp2", f"evaluate.text={golden}/text.txt"]
    printed = {
        "plan": json.loads(cli("plan", "--json", *asked).out),
        "replay": json.loads(cli("replay", finished, "--json").out),
        "report": json.loads(cli("report", golden / "sweep/latest", "--json").out),
        "result.json": read("outputs/latest/result.json"),
        "generations.jsonl": rows("outputs/latest"),
    }
    assert {name: missing(offered, name, value) for name, value in printed.items()} == {name: set() for name in printed}


def test_python_names_take_the_calls_that_they_took(offered):
    for name, then in documented_names(offered["names"]).items():
        if then is None:
            assert isinstance(named(name), type)
        else:
            assert_takes_its_calls(named(name), then)


def test_a_loaded_engine_takes_the_calls_that_it_took(golden, offered):
    """The docs show its methods, and not its class."""
    with pipeline.load([f"recipe={golden}/usual.yaml"]) as engine:
        for method in ("generate", "score"):
            assert_takes_its_calls(getattr(engine, method), offered["names"][f"pipeline.api:Engine.{method}"])


def assert_takes_its_calls(function, then):
    today = parameters(function)
    positional = [each for each in then if each["kind"].startswith("POSITIONAL")]
    assert today[: len(positional)] == positional
    assert [each for each in then if each not in today] == []
    added = [each for each in today if each not in then]
    assert all("default" in each or each["kind"].startswith("VAR") for each in added)


def test_python_results_keep_their_attributes(golden, offered):
    found = results(golden)
    kinds = {expression: kind_of(expression, found) for expression in offered["attributes"]}
    assert kinds == offered["attributes"]
    assert issubclass(pipeline.Failed, Exception)


def test_an_observer_written_for_the_release_hears_of_each_stage(golden):
    heard = []

    class Listener(named("pipeline.api:Observer")):
        def planned(self, plan):
            heard.append(plan.world_size)

        def started(self, stage):
            heard.append(stage)

        def progress(self, done, total):
            heard.append((done, total))

        def finished(self, stage, result):
            heard.append((stage, result.status))

    pipeline.run([f"recipe={golden}/usual.yaml"], until="run", observer=Listener())
    expected = [1, ("convert", "cached"), "run", (4, 4), ("run", "done")]
    assert list(dict.fromkeys(each for each in heard if each in expected)) == expected
