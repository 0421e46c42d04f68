"""backend=vllm through the command, against the stand-in."""

import pytest

from tests.trtllm import assert_tokens_equal
from tests.vllm import vllm_run


@pytest.mark.long
def test_a_run_gives_the_tokens_of_transformers(cli, standin_vllm, llama):
    outcome = cli(*vllm_run(llama, standin_vllm), "hardware=cpu", "evaluate.parity=false")
    assert_tokens_equal(outcome.rows, llama)
