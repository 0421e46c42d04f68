"""The reader of stored runs, on the records that each release wrote."""

import json
import math
import shutil
from datetime import datetime

import pytest

from pipeline.config.keys import DEFAULTS
from pipeline.errors import Refused
from pipeline.forecast.calibration import read_calibration_samples
from pipeline.store.files import MissingFile, NewerFormat
from pipeline.store.runs import StoredRun, kept_answers, newest_runs
from tests import tiny
from tests.released.golden import RELEASES, SAMPLED, only, read, rows, unpack

FIRST, SECOND = RELEASES[:2]


@pytest.fixture
def finished_by(tmp_path):
    """Returns a copy of a release's finished run."""
    return lambda release: StoredRun(only(unpack(tmp_path / release, release) / "finished/runs"))


@pytest.mark.parametrize("release", RELEASES)
def test_every_file_of_every_released_record_is_read(tmp_path, release):
    runs = [StoredRun(file.parent) for file in unpack(tmp_path, release).rglob("plan.json")]
    assert len(runs) >= 7
    for run in runs:
        assert run.read_plan().world_size == read(run.plan_file)["world_size"]
        result, stored = run.read_result(), read(run.result_file)
        assert (result.status, result.metrics) == (stored["status"], stored["metrics"])
        assert (run.read_probes() is not None) == run.probes_file.exists()
        if run.request_file.exists():
            assert run.read_settings(DEFAULTS).keys() == DEFAULTS.keys()
            assert len(run.read_prompts()) == run.read_plan().workload.count
        if run.generations_file.exists():
            assert [row.text for row in run.generations()] == [row["text"] for row in rows(run.path)]


def test_a_setting_that_is_newer_than_the_run_has_its_default(finished_by):
    settings = finished_by(FIRST).read_settings({"parallel.dp": 1, "parallel.tp": 1})
    assert (settings["parallel.dp"], settings["parallel.tp"]) == (1, 2)


def test_a_run_that_recorded_no_date_printed_the_day_that_it_began(finished_by):
    first, second = finished_by(FIRST), finished_by(SECOND)
    started = datetime.fromisoformat(read(first.result_file)["started"])
    assert first.read_date() == started.astimezone().date().isoformat()
    assert second.read_date() is None  # it recorded that its template printed none
    tiny.edit_json(second.plan_file, workload=read(second.plan_file)["workload"] | {"date": "2024-07-26"})
    assert second.read_date() == "2024-07-26"


@pytest.mark.parametrize("release", RELEASES)
def test_kept_answers_come_from_the_generations_where_the_result_has_none(finished_by, release):
    run = finished_by(release)
    texts = [row["text"] for row in rows(run.path)]
    assert [answer.text for answer in run.read_kept_answers()] == texts
    assert [each.tokens for each in run.read_kept_answers()] == [
        each.tokens for each in kept_answers(run.generations())
    ]
    run.generations_file.unlink()
    assert [answer.text for answer in run.read_kept_answers()] == ([] if release == FIRST else texts)
    assert run.read_result(with_answers=False).answers == ()


@pytest.mark.parametrize("release", RELEASES)
def test_edited_prompts_are_noticed_with_or_without_a_digest(finished_by, release):
    run = finished_by(release)
    lines = run.prompts_file.read_bytes().splitlines(keepends=True)
    for edited in (lines[:-1], lines[::-1]):
        run.prompts_file.write_bytes(b"".join(edited))
        with pytest.raises(Refused, match=r"prompts\.jsonl"):
            run.read_prompts()


@pytest.mark.parametrize("release", RELEASES)
def test_ok_beside_a_skipped_check_is_read_as_unchecked(finished_by, release):
    run = finished_by(release)
    tiny.edit_json(run.result_file, skipped_checks={"parity": "No torch."})
    assert (run.read_result().status, run.was_recorded_as_ok()) == ("unchecked", True)
    tiny.edit_json(run.result_file, status="unchecked")
    assert not run.was_recorded_as_ok()


def test_a_result_that_lacks_a_stage_is_damaged_and_calibrates_nothing(finished_by, tmp_path):
    run = finished_by(SECOND)
    stages = read(run.result_file)["stages"]
    del stages["run"]
    tiny.edit_json(run.result_file, stages=stages, skipped_checks={"parity": "No torch."})
    with pytest.raises(Refused, match=r"result\.json"):
        run.read_result()

    shutil.copytree(run.path, tmp_path / "others/runs/damaged")
    assert read_calibration_samples(tmp_path / "others") == []


def test_a_forecast_learns_from_the_plan_whether_its_run_sampled(finished_by):
    run = finished_by(SECOND)
    forecast = read(run.result_file)["forecast"]
    assert "sampled" not in forecast["uncalibrated"]["subject"]
    assert run.read_result().forecast.uncalibrated.subject.sampled is False

    tiny.edit_json(run.plan_file, generation=read(run.plan_file)["generation"] | {"temperature": 1})
    assert run.read_result().forecast.uncalibrated is None  # our sampler was slower then
    forecast["uncalibrated"]["subject"]["backend"] = "trtllm"
    tiny.edit_json(run.result_file, forecast=forecast)
    assert run.read_result().forecast.uncalibrated.subject.sampled is True

    run.plan_file.unlink()
    assert run.read_result().forecast.uncalibrated is None


def test_a_sampled_run_keeps_the_version_of_its_sampler(tmp_path):
    plan = StoredRun(only(unpack(tmp_path, SECOND, SAMPLED) / "sampled/runs")).read_plan()
    assert (plan.generation.temperature > 0, plan.sampler_version) == (True, 1)


def test_a_figure_that_was_not_finite_is_read_as_nan(finished_by):
    run = finished_by(SECOND)
    check = {"metric": "kl", "relation": "<=", "bound": None, "passed": False}
    tiny.edit_json(run.result_file, metrics={"kl": None}, checks=[check])
    result = run.read_result()
    assert math.isnan(result.metrics["kl"])
    assert math.isnan(result.checks[0].bound)


@pytest.mark.parametrize(("name", "method"), [("plan.json", "read_plan"), ("result.json", "read_result")])
def test_a_missing_file_a_newer_one_and_a_damaged_one_are_told_apart(finished_by, name, method):
    run = finished_by(SECOND)
    file = run.path / name

    def refusal_type():
        with pytest.raises(Refused, match=name) as raised:
            getattr(run, method)()
        return raised.type

    for content in (b"[]", b"\xff{", json.dumps(read(file) | {"stages": 3}).encode(), b'{"a":' + b"[" * 200_000):
        file.write_bytes(content)
        assert refusal_type() is Refused
    file.write_text('{"format_version": 99}')
    assert refusal_type() is NewerFormat
    file.unlink()
    assert refusal_type() is MissingFile


def test_runs_and_points_are_listed_newest_first_without_being_read(tmp_path):
    for name in ("runs/1", "runs/3", "sweeps/2/001", "sweeps/2/002"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "result.json").write_text("damaged")
    listed = [str(run.path.relative_to(tmp_path)) for run in newest_runs(tmp_path)]
    assert listed == ["runs/3", "sweeps/2/001", "sweeps/2/002", "runs/1"]
