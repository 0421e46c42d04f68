"""In these releases `backend=auto` gave onnxruntime on a CPU. What they stored keeps that backend, and its engines."""

import json

import pytest

from tests import tiny
from tests.released.golden import only, read, rows

BACKEND = "backend.name"


@pytest.fixture(autouse=True)
def backend_left_to_auto(golden):
    """The releases' runs named their backend. This makes their requests those of runs that did not."""
    for file in golden.glob("**/request.json"):
        request = read(file)
        stated = [key for key in request["stated"] if key != BACKEND]
        tiny.edit_json(file, stated=stated, automatic=[*request["automatic"], BACKEND])


def engine_key(run):
    return read(run / "plan.json")["stages"]["build"]["key"]


def test_a_replay_keeps_the_backend(cli, finished):
    outcome = cli("replay", finished, "evaluate=none", "--json")
    assert BACKEND not in json.loads(outcome.out)["differences"]
    assert read("outputs/latest/plan.json")["engine"]["backend"] == "onnxruntime"
    assert outcome.rows == rows(finished)


def test_an_export_keeps_the_engine(cli, finished):
    cli("export", finished, "serve.export_dir=made")
    assert read("made/export.json")["engine_key"] == engine_key(finished)


@pytest.mark.long
def test_a_resumed_run_keeps_the_backend(cli, golden):
    run = only(golden / "interrupted/runs")
    cli("resume", run)
    assert read(run / "plan.json")["engine"]["backend"] == "onnxruntime"


@pytest.mark.long
def test_a_sweeps_point_that_never_ran_keeps_the_backend(cli, golden):
    point = golden / "sweep/latest/001"
    for name in ("result.json", "plan.json", "generations.jsonl"):
        (point / name).unlink()
    cli("resume", golden / "sweep/latest")
    assert read(point / "plan.json")["engine"]["backend"] == "onnxruntime"


def test_a_gate_keeps_its_baselines_backend_unless_one_is_named(cli, golden, finished):
    def planned_backend(backend):
        words = [f"recipe={golden}/usual.yaml", "evaluate.speed=false", f"evaluate.baseline={finished}"]
        return json.loads(cli("plan", "--json", *words, f"backend={backend}").out)["engine"]["backend"]

    assert planned_backend("auto") == "onnxruntime"
    assert planned_backend("numba") == "numba"
