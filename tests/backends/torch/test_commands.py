"""The torch backend through the commands, with ranks and servers in processes of their own."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch

from tests import servers, tiny
from tests.backends.torch.conftest import ON_THE_GPU
from tests.launch.test_supervision import right_tokens

pytestmark = [pytest.mark.long, servers.LEGACY_COMPLETIONS]
SHORT = ("generation.max_new_tokens=12", "limits.max_seq_len=256")


def test_a_run_is_evaluated_on_its_own_device(torch_backend, cli, llama):
    Path("text.txt").write_text(" ".join(tiny.CORPUS))
    outcome = cli(llama.override, *torch_backend, *SHORT, "dtype=float32", "evaluate.text=text.txt")
    metrics = outcome.result["metrics"]
    assert (outcome.result["status"], outcome.statuses) == ("ok", ["done"] * 4)
    right_tokens(outcome.rows, llama, 12)
    assert metrics["max_logit_error"] < 1e-3
    assert metrics["perplexity"] == pytest.approx(metrics["reference_perplexity"], rel=1e-4)
    assert metrics["output_tokens_per_s"] > 0
    parity = json.loads(Path("outputs/latest/plan.json").read_text())["evaluation"]["parity"]
    assert parity["reference_gpu"] == (0 if torch_backend == ON_THE_GPU else None)


def test_a_sampled_run_is_replayed_and_its_engine_runs_alone(torch_backend, cli, own_llama):
    sampling = ["generation.temperature=0.9", "generation.top_p=0.9", "generation.max_new_tokens=12"]
    first = cli("run", own_llama.override, *torch_backend, *sampling, "dtype=int4", "dtype.compute=float32")
    rows, engine = first.rows, shutil.copytree(first.result["stages"]["build"]["path"], "engine")
    assert cli("replay", "outputs/latest").rows == rows
    for gone in ("outputs", own_llama.path):
        shutil.rmtree(gone)
    assert cli("run", f"engine={engine}", *torch_backend, *sampling).rows == rows


def test_an_export_serves_the_openai_client_and_passes_verify(torch_backend, cli, llama, tmp_path):
    model = servers.chatty(llama, tmp_path)
    cli("run", model.override, *torch_backend, *SHORT, "dtype=float32")
    folder = Path(json.loads(cli("export", "outputs/latest", "--json").out)["path"]).rename("moved").absolute()
    for gone in ("outputs", model.path):
        shutil.rmtree(gone)

    env = os.environ | {"PIPELINE": servers.program()}
    with servers.serving(executable=[folder / "launch.sh"], env=env) as server:
        client = openai.OpenAI(base_url=server.where["url"], api_key="none", max_retries=0)
        asked = {"model": client.models.list().data[0].id, "max_tokens": 12}

        def complete(ids):
            extra = {"return_token_ids": True}
            return client.completions.create(**asked, prompt=ids, logprobs=2, extra_body=extra).choices[0]

        prompts = [list(range(10, 10 + length)) for length in (1, 5, 40, 17, 100, 9)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            choices = list(pool.map(complete, prompts))
        chat = asked | {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0.8, "seed": 3}
        whole = client.chat.completions.create(**chat).choices[0].message.content
        chunks = client.chat.completions.create(**chat, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        cli("verify", folder, server.where["url"])

    for ids, choice in zip(prompts, choices, strict=True):
        expected = llama.generate(ids, 12)
        assert tuple(choice.token_ids) == expected
        logprobs = torch.tensor(llama.logits([*ids, *expected[:-1]])[len(ids) - 1 :]).log_softmax(-1)
        np.testing.assert_allclose(choice.logprobs.token_logprobs, logprobs.max(-1).values, atol=2e-3)
