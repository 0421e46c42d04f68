"""A run's scores are of the answers that vLLM will serve."""

from pathlib import Path

import pytest

from tests.evaluation.test_reasoning_schema import SETTINGS, make_reasoning
from tests.vllm import vllm_run


@pytest.mark.long
def test_a_schema_holds_from_the_first_token_in_a_run_and_when_served(cli, own_llama, standin_vllm):
    make_reasoning(own_llama)
    settings = [word for word in vllm_run(own_llama, standin_vllm) if not word.startswith(("prompts.", "generation."))]
    outcome = cli(*settings, *SETTINGS, "evaluate=accuracy")
    assert outcome.result["metrics"]["score.exact"] == 1
    assert not any("reasoning" in row for row in outcome.rows)

    assert "Stages\n\n" not in cli("export", "outputs/latest", "serve.export_dir=made").out  # nothing is built
    exported = "".join(file.read_text() for file in Path("made").glob("*.yaml"))
    assert "max-model-len" in exported
    assert "reasoning-parser" not in exported
