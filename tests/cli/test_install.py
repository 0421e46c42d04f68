"""The package as users install it, run from an empty folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT, command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment with the wheel and no extras, so it has neither torch nor an MPI of its own."""
    place = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "build", "--outdir", place, ROOT], check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "venv", place / "venv"], check=True)
    wheel = next(place.glob("*.whl"))
    subprocess.run([place / "venv/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", wheel], check=True)
    return place / "venv/bin"


def test_the_wheel_with_no_extras(installed, llama):
    Path("pipeline.py").write_text("raise SystemExit('a file of the user was imported')")
    how = {"executable": [installed / "pipeline"], "env": os.environ | {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}}
    outcome = command("recipe=story", llama.override, **how)
    assert (outcome.statuses, list(outcome.result["skipped_checks"])) == (["done"] * 4, ["parity"])
    assert "pip install mpich" in command(llama.override, "parallel=tp2", code=2, **how).err


def test_the_wheel_replays_a_sweeps_point_elsewhere_after_its_preset_changed(installed, llama, tmp_path):
    how, preset = {"executable": [installed / "pipeline"]}, Path("conf/dtype/mine.yaml")
    preset.parent.mkdir(parents=True)
    preset.write_text("weights: int4")
    command("-m", "run", llama.override, "dtype=float32,mine", "generation.max_new_tokens=8", **how)
    assert "2 runs compared" in Path("outputs/latest/report.html").read_text()
    preset.write_text("weights: int8")
    shown = command("replay", Path("outputs/latest/002").resolve(), cwd=tmp_path, **how).out
    assert ["int4" in shown, "the same for 3 prompts" in shown, "changed   nothing" in shown] == [True] * 3


@pytest.mark.parametrize("layout", ["tp2", "tp2pp2"])
def test_the_systems_open_mpi(installed, llama, layout):
    if not shutil.which("mpiexec.openmpi"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's openmpi-bin")
    # Another MPI's launcher comes first on PATH, and must not be the one that is used.
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    outcome = command("run", llama.override, f"parallel={layout}", executable=[installed / "pipeline"], env=env)
    assert outcome.result["launch_command"][0].endswith("mpiexec.openmpi")
    for row in outcome.rows:
        assert tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], 64)


def test_a_git_url(installed, llama):
    pip = [installed / "pip", "install", "-q", "--force-reinstall", "--no-deps", f"git+file://{ROOT}"]
    subprocess.run(pip, check=True)
    assert len(command("run", llama.override, executable=[installed / "pipeline"]).rows) == 3
