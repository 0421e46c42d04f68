"""Probes and `pipeline verify` on TensorRT-LLM's stand-in, which gives no log probabilities."""

import pytest

from tests import servers
from tests.trtllm import family as family
from tests.trtllm import llama as llama
from tests.trtllm import short_run
from tests.trtllm import toolchain as toolchain
from tests.verify.test_probes import probes
from tests.verify.test_verify import verified


@pytest.mark.slow
def test_an_engine_that_only_searches_beams_is_probed_with_them_and_verified(cli, toolchain, llama):
    cli("run", *short_run(llama, "trtllm_torch"), "generation.num_beams=2", "limits.max_seq_len=96")
    for probe in probes():
        row, new_tokens = probe["row"], probe["generation"]["max_new_tokens"]
        assert tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], new_tokens, num_beams=2)
        assert "logprobs" not in probe
    with servers.serving("outputs/latest") as server:
        outcomes = verified(cli, "outputs/latest", server.root)[0]
    assert [name for name, outcome in outcomes.items() if outcome != "ok"] == ["logprobs"]
