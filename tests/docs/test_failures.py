"""The four commands in docs/guides/tensorrt-llm-errors.md: planned at full size, and run on tiny models."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

import pipeline
from tests import servers, tiny
from tests.conftest import ROOT
from tests.serve.test_triton import GENERATE
from tests.serve.test_triton import env as env
from tests.serve.test_triton import tensorrtllm as tensorrtllm
from tests.trtllm import WIDE
from tests.trtllm import family as family
from tests.trtllm import toolchain as toolchain

PAGE = (ROOT / "docs/guides/tensorrt-llm-errors.md").read_text(encoding="utf-8").replace("\\\n", "")
RANKS, TRITON, BOOK, BEAMS = map(shlex.split, re.findall(r"^```sh\npipeline (.*)$", PAGE, re.MULTILINE))
SHORT = "generation.max_new_tokens=12"  # the stand-in has no KV cache


@pytest.fixture(autouse=True)
def book(workplace):
    Path("book.txt").write_bytes(b"The dog sleeps on.\r\\n" * 3000 + b"The end.")


@pytest.mark.parametrize(
    ("words", "reported", "flags"),
    [
        (RANKS, ("llama", "bfloat16", 2, 1096, "l4"), "size 1 --max_input_len 3000 --max_seq_len 4096"),
        ([*TRITON, "hardware=l4"], ("chatglm", "float16", 1, 64, "l4"), "--kv_cache_type paged"),
        ([*BOOK, "hardware=l4"], ("llama", "float16", 2, 128, "l4"), "--max_seq_len 4096 .* --gemm_plugin auto"),
        (BEAMS, ("baichuan", "float16", 2, 512, "rtx3090"), "2048 --max_beam_width 2 .* --gemm_plugin auto"),
    ],
    ids=["ranks", "triton", "book", "beams"],
)
def test_each_plans_at_full_size_as_it_was_reported(words, reported, flags):
    plan = pipeline.plan(words[1:])
    engine, answer = plan.engine, plan.generation.max_new_tokens
    assert (engine.model.family, engine.precision, engine.parallel.tp, answer, plan.device.name) == reported
    assert engine.model.hidden_size >= 4096
    assert re.search(flags, plan.commands["builder"])


def test_the_first_reports_driver_is_refused(toolchain, machine, refusal, family):
    machine("l4", "l4", driver="525.105.17", cuda=12000)
    said = refusal(*RANKS, f"model.source={family('llama').path}", "limits=default", SHORT)
    assert "driver 525.105.17 runs up to 12.0. Install driver 580" in said


@pytest.fixture
def llama_2(tmp_path):
    return tiny.native(tmp_path / "llama", "llama", **WIDE, num_hidden_layers=1, max_position_embeddings=4096)


def assert_likely(model, prompt, answer):
    """Half precision, or a beam, may pick another token than the likeliest, but never an unlikely one."""
    logits = model.logits([*prompt, *answer])[len(prompt) - 1 : -1]
    assert answer
    assert all((each > each[token]).sum() < 4 for each, token in zip(logits, answer, strict=True))


@pytest.mark.slow
def test_too_few_ranks(toolchain, cli, llama_2):
    outcome = cli(*RANKS, f"model.source={llama_2.path}", f"prompts.text={'W' * 2999}", SHORT)
    (row,) = outcome.rows
    assert (outcome.result["world_size"], len(row["prompt_token_ids"])) == (2, 3000)
    assert_likely(llama_2, row["prompt_token_ids"], row["token_ids"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_tritons_rank_count(tensorrtllm, family, ranks):
    model = family("chatglm2")
    asked = [*TRITON[1:], f"model.source={model.path}", f"parallel.tp={ranks}", "prompts.text=Hello", SHORT]
    with servers.serving(*asked, env=os.environ) as server:
        assert sum(process.name() == "tritonserver" for process in server.family) == ranks
        answer = server.post(GENERATE, text_input="Hello").json()["output_ids"]
    (prompt,) = pipeline.plan(asked).prompts
    assert_likely(model, prompt.token_ids, answer)


@pytest.mark.slow
def test_an_accidental_batch(toolchain, cli, llama_2):
    outcome = cli(*BOOK, f"model.source={llama_2.path}", "generation.max_new_tokens=4")
    (row,) = outcome.rows
    assert (outcome.result["world_size"], len(row["prompt_token_ids"])) == (2, 4096 - 4)
    assert row["dropped_tokens"] > 10_000
    assert_likely(llama_2, row["prompt_token_ids"], row["token_ids"])


@pytest.mark.slow
def test_beams(toolchain, machine, cli, tmp_path):
    machine("rtx3090", "rtx3090")
    model = tiny.baichuan(tmp_path / "baichuan", 1, 13, **WIDE, max_position_embeddings=4096)
    asked = [*BEAMS[1:], f"model.source={model.path}", "prompts.text=Hello, world!", SHORT]
    cli("build", *asked, "generation.num_beams=1")
    outcome = cli("run", *asked)
    assert (outcome.statuses[:3], outcome.result["world_size"]) == (["cached", "done", "done"], 2)
    built = json.loads(Path(outcome.result["stages"]["build"]["path"], "config.json").read_text())
    assert built["build_config"]["max_beam_width"] == 2
    (row,) = outcome.rows
    assert tuple(row["token_ids"]) == model.generate(row["prompt_token_ids"], 12, num_beams=2)
