"""Beside transformers 4.57, which TensorRT-LLM 1.2.1 pins: the package resolves, converts, runs and evaluates."""

import os
import subprocess
import sys

import pytest

from tests import tiny
from tests.conftest import ROOT, command

pytestmark = pytest.mark.slow

PINNED = "transformers==4.57.3"
BESIDE_TRTLLM = (PINNED, "huggingface-hub<1", "tokenizers<0.23")
AGAIN = [
    "tests/models/test_checkpoint.py",
    *(
        f"tests/models/test_families.py::test_family_matches_its_reference[numba-{name}-tp1]"
        for name in ("llama", "mistral", "qwen2", "qwen3", "gpt2", "baichuan2_13b", "chatglm2")
    ),
]


def pip_install(*words):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *words], check=True)


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    """An environment in which the older release, and the two libraries that it holds back, come first."""
    folder = tmp_path_factory.mktemp("transformers4")
    pip_install("--no-deps", "--no-compile", "--target", folder, *BESIDE_TRTLLM)
    # The newer hub client's pytest plugin is listed, but can no longer be imported.
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def test_the_package_can_be_installed_with_it():
    pip_install("--dry-run", ROOT, PINNED)


def test_the_tests_of_convert_and_run_pass(older, tmp_path):
    script = "import sys, pytest, transformers; assert transformers.__version__ == '4.57.3'; sys.exit(pytest.main())"
    words = [sys.executable, "-c", script, "-q", f"--basetemp={tmp_path / 'inner'}", "-p", "no:cacheprovider", *AGAIN]
    done = subprocess.run(words, cwd=ROOT, env=older, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_its_reference_reads_a_folder_that_a_later_release_saved(older, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    model = tiny.native(tmp_path / "model", "llama", rope_parameters=rope)
    result = command(model.override, "generation.max_new_tokens=8", "evaluate.parity=true", env=older).result
    assert (result["versions"]["transformers"], result["metrics"]["top1_agreement"]) == ("4.57.3", 1)
