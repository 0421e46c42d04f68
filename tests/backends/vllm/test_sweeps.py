"""One table for vLLM and the other backends, from measurements and from forecasts."""

import csv
from pathlib import Path

import pytest

from tests.vllm import vllm_run

pytestmark = pytest.mark.long


def summary_rows(folder):
    return list(csv.DictReader((folder / "summary.csv").read_text(encoding="utf-8-sig").splitlines()))


def test_backends_are_measured_in_one_table_with_a_winner(cli, standin_vllm, llama):
    asked = [word for word in vllm_run(llama, standin_vllm) if not word.startswith("backend=")]
    shown = cli("-m", "backend=numba,onnxruntime,vllm", *asked).out
    folder = Path("outputs/latest").resolve()
    rows = summary_rows(folder)
    assert [(row["backend"], row["status"]) for row in rows] == [("numba", "ok"), ("onnxruntime", "ok"), ("vllm", "ok")]
    assert all(float(row["kl"]) < 1e-4 for row in rows)
    assert [bool(row["engine_size_mib"]) for row in rows] == [True, True, False]

    speeds = [float(row["output_tokens_per_s"]) for row in rows]
    for text in (shown, (folder / "report.html").read_text()):
        assert f"Best: #{1 + speeds.index(max(speeds))}" in text
        assert "The KL of #3" in text

    by_size = cli("report", folder, "select.objective=engine_size_mib").out
    assert "of the 2 of 3 runs that qualify" in by_size


def test_backends_are_forecast_in_one_table_that_says_where_ranges_overlap(cli):
    shown = cli("plan", "-m", "backend=torch,tensorrt,vllm", "model=llama3_8b", "hardware=h100").out
    (folder,) = Path("outputs/reports").iterdir()
    speeds = [float(row["forecast.output_tokens_per_s"]) for row in summary_rows(folder)]
    assert speeds.index(max(speeds)) == 0
    for text in (shown, (folder / "report.html").read_text()):
        assert "Best by forecast: #1" in text
        assert "Its range overlaps that of #2, #3" in text
