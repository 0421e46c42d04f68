"""`pipeline serve` with vLLM's own server."""

import json
import os
from pathlib import Path

import pytest
import requests
import transformers

from tests import servers, tiny
from tests.backends.vllm.handover import AUTHORIZED, KEY, files_with
from tests.problems import find_problem
from tests.vllm import vllm_run

QUESTION = [{"role": "user", "content": "Hello there"}]


def test_a_plain_client_gets_the_settings_and_only_with_the_key(any_vllm, own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    tokenizer = transformers.AutoTokenizer.from_pretrained(own_llama.path)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    engine = (own_llama.override, "backend=vllm", "hardware=cpu", f"backend.command={any_vllm}", "dtype=fp32")
    settings = ("prompts.system=Be brief.", "generation.repetition_penalty=1.6", "limits.max_seq_len=128")

    with servers.serving(*engine, *settings, env=os.environ | {"PIPELINE_API_KEY": KEY}) as server:
        body = {"model": "any", "messages": QUESTION, "max_tokens": 8, "return_token_ids": True}
        answer = server.post("/v1/chat/completions", AUTHORIZED, **body).json()
        assert answer["choices"][0]["token_ids"] == list(own_llama.generate(prompt, 8, repetition_penalty=1.6))
        assert answer["usage"]["prompt_tokens"] == len(prompt)
        assert server.where["model"] == own_llama.path.name
        assert server.post("/invocations", **body).status_code == 401
        assert not [process for process in server.family if KEY in " ".join(process.cmdline())]

        body = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True, "stream": True}
        url = f"{server.root}/v1/completions"
        with requests.post(url, json=body, headers=AUTHORIZED, stream=True, timeout=120) as stream:
            server.driver.terminate()
            events = [line for line in stream.iter_lines() if line]
        assert json.loads(events[-2].removeprefix(b"data: "))["choices"][0]["finish_reason"] == "length"
        assert server.driver.wait(120) == 0
    assert files_with(KEY, Path.cwd()) == []


@pytest.mark.long
def test_a_server_that_ends_is_reported(cli, standin_vllm, llama):
    outcome = cli("serve", *vllm_run(llama, standin_vllm), "serve.port=0", "backend.options.no_such_flag=1", code=1)
    assert "--no-such-flag" in outcome.err


@pytest.mark.long
@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("serve.host=0.0.0.0", "serve.host"),
        ("serve.options.grpc=true", "serve.options.grpc"),
        ("serve.options.hf_overrides.token=hf_abcdefghijklmnopqrstuvwxyz01", "serve.options.hf-overrides"),
    ],
)
def test_what_would_let_strangers_in_is_refused(refused, standin_vllm, llama, monkeypatch, override, key):
    monkeypatch.delenv("PIPELINE_API_KEY", raising=False)
    assert find_problem(refused("serve", *vllm_run(llama, standin_vllm), "serve.port=0", override), key=key)


def test_our_own_server_takes_no_options(refused, llama):
    assert find_problem(refused("serve", llama.override, "serve.options.enable_lora=true"), key="serve.options")
