"""The stand-in for vLLM in standins/vllm, a real installation, and what tests of either share."""

import json
import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.trtllm import short_run

STANDIN = Path(__file__).parent / "standins" / "vllm"


@pytest.fixture(scope="session")
def standin_vllm(tmp_path_factory):
    """The program of a stand-in that tests share, which is a CPU build."""
    return install_standin(tmp_path_factory.mktemp("vllm-env"))


def install_standin(folder, version="0.32.0+cpu"):
    """Returns the stand-in's program, in an environment of its own that also sees the packages of this one."""
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    (packages / "standin.pth").write_text(f"{sysconfig.get_path('purelib')}\n")
    (packages / "vllm").symlink_to(STANDIN / "vllm")
    (packages / f"vllm-{version}.dist-info").mkdir()
    (packages / f"vllm-{version}.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    program = folder / "bin" / "vllm"
    program.write_text(f"#!{folder}/bin/python\nfrom vllm.cli import main\n\nmain()\n")
    program.chmod(0o755)
    return str(program)


@pytest.fixture(scope="session")
def real_vllm():
    """The program of the installation that `make test-vllm VLLM=DIR` names."""
    folder = os.environ.get("VLLM")
    if not folder:
        pytest.skip("needs an environment that has vLLM: make test-vllm VLLM=DIR")
    return str(Path(folder).absolute() / "bin" / "vllm")


@pytest.fixture(
    scope="session",
    params=[pytest.param("standin_vllm", marks=pytest.mark.long), pytest.param("real_vllm", marks=pytest.mark.vllm)],
)
def any_vllm(request):
    """Each program in turn, so that the same test holds the stand-in to what the real server does."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def vllm_starts(tmp_path, monkeypatch):
    """vllm_starts() returns the arguments, environment and process ids of each start of the stand-in so far."""
    record = tmp_path / "vllm-starts.jsonl"
    record.touch()
    monkeypatch.setenv("STANDIN_VLLM_RECORD", str(record))
    return lambda: [json.loads(line) for line in record.read_text().splitlines()]


def vllm_run(model, program):
    """Overrides for a short run in float32, so that tokens can equal transformers'."""
    return [*short_run(model, "vllm"), "hardware=cpu", f"backend.command={program}"]
