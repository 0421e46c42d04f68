"""What 3ceb6e6 was the first to write: a tracked run with a draft, its export, and a verification."""

import json
import os
from pathlib import Path

import pytest

from tests import servers
from tests.released.golden import only, read, rows, unpack
from tests.released.test_artifacts import assert_serves


@pytest.fixture
def golden(tmp_path):
    return unpack(tmp_path / "golden", "3ceb6e6")


@pytest.fixture
def drafted(golden):
    return only(golden / "drafted/runs")


def test_a_run_with_a_draft_replays(cli, drafted):
    outcome = cli("replay", drafted, "evaluate=none", "--json")
    assert json.loads(outcome.out)["same_tokens"] is True
    assert outcome.rows == rows(drafted)
    assert read("outputs/latest/plan.json")["speculation"]["draft"]["engine"]["quantization"]["weights"] == "int4"


def test_a_run_with_a_draft_is_exported_with_that_draft(cli, golden, drafted):
    cli("export", drafted, "serve.export_dir=made")
    then, now = read(golden / "exports/drafted/export.json"), read("made/export.json")
    assert then["draft_key"]
    assert (now["engine_key"], now["draft_key"]) == (then["engine_key"], then["draft_key"])


@pytest.mark.long
def test_an_export_with_a_draft_starts_and_is_verified_without_probes(cli, golden):
    export = (golden / "exports/drafted").rename("export").absolute()
    golden.rename("gone")
    env = os.environ | {"PIPELINE": servers.program()}
    with servers.serving("generation.max_new_tokens=16", executable=[export / "launch.sh"], env=env) as server:
        assert_serves(server, rows(export / "results"))
        said = cli("verify", export, server.where["url"]).out
    assert "The endpoint agrees with the run" in said
    assert "has no probes" in said


def test_a_verification_is_listed_and_reported(cli, golden, drafted):
    verification = only(golden / "verified/runs")
    assert read(verification / "verification.json")["format_version"] == 1
    assert "endpoint model" in cli("runs", f"output_dir={golden}/verified").out
    compared = json.loads(cli("report", drafted, verification, "--json").out)["runs"]
    assert [run["status"] for run in compared] == ["ok", "ok"]


@pytest.mark.long
def test_a_tracked_run_keeps_its_identity_in_another_tracker(cli, drafted):
    then = read(drafted / "tracking.json")
    cli("resume", drafted, f"track.uri=sqlite:///{Path('mlflow.db').absolute()}", "track.timeout_s=600")
    now = read(drafted / "tracking.json")
    assert now["id"] == then["id"]
    assert now["delivered"] not in (None, then["delivered"])
