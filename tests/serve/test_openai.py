"""The OpenAI-style endpoint, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import requests
import torch
import transformers

from tests import servers, tiny

pytestmark = servers.LEGACY_COMPLETIONS

IDS = {"return_token_ids": True}
HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = ["generation.temperature=0.9", "generation.top_p=0.8", "generation.seed=7"]


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return servers.chatty(llama, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def words(model):
    return transformers.AutoTokenizer.from_pretrained(model.path)


def _serving_a_run(model, tmp_path_factory, *overrides):
    folder, env = tmp_path_factory.mktemp("openai"), servers.environment(tmp_path_factory)
    limits = [
        "limits.max_batch_size=4",
        "limits.max_beam_width=2",
        "limits.max_input_len=600",
        "limits.max_seq_len=2048",
    ]
    rows = servers.run_rows(folder, model.override, "generation.max_new_tokens=16", *limits, *overrides, env=env)
    with servers.serving(
        "outputs/latest", "serve.max_body_mib=1", "generation.max_new_tokens=16", folder=folder, env=env
    ) as server:
        server.rows = rows
        server.client = openai.OpenAI(base_url=server.where["url"], api_key="none", max_retries=0)
        yield server


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    yield from _serving_a_run(model, tmp_path_factory, "parallel=tp1")


@pytest.fixture(scope="module")
def sampling_on_two_ranks(model, tmp_path_factory):
    yield from _serving_a_run(model, tmp_path_factory, "parallel=tp2", *SAMPLED)


@pytest.fixture
def complete(server):
    return lambda prompt, extra=None, **asked: server.client.completions.create(
        model="llama", prompt=prompt, extra_body=IDS | (extra or {}), **asked
    )


@pytest.mark.parametrize(("name", "ranks"), [("server", 1), ("sampling_on_two_ranks", 2)])
@pytest.mark.sample("^(?!sampling)")
def test_clients_get_the_tokens_of_the_run(request, name, ranks):
    server = request.getfixturevalue(name)

    def ask(row):
        asked = {"model": "llama", "extra_body": IDS}
        chat = asked | {"messages": [{"role": "user", "content": row["prompt"]}]}
        whole = server.client.chat.completions.create(**chat)
        (choice,) = whole.choices
        assert (choice.prompt_token_ids, choice.token_ids) == (row["prompt_token_ids"], row["token_ids"])
        assert (choice.message.content, choice.finish_reason) == (row["text"], row["finish_reason"])
        counts = len(row["prompt_token_ids"]), len(row["token_ids"])
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts

        *chunks, last = server.client.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}
        )
        assert [chunk.choices[0].token_ids for chunk in chunks] == [[token] for token in row["token_ids"]]
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == row["text"]
        assert (chunks[0].choices[0].delta.role, last.choices) == ("assistant", [])
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == counts

        by_ids = server.client.completions.create(prompt=row["prompt_token_ids"], **asked)
        assert by_ids.choices[0].token_ids == row["token_ids"]

    with ThreadPoolExecutor(8) as clients:  # twice the batch, so that some join it later
        assert len(list(clients.map(ask, server.rows * 2))) == 8
    assert len(server.ranks) == ranks


def test_each_form_of_prompt(complete, model, words):
    ids = [words.encode(text) for text in tiny.PROMPTS[:2]]
    expected = [model.generate(prompt, 6) for prompt in ids]
    for prompt, count in ((tiny.PROMPTS[:2], 2), (ids, 2), (tiny.PROMPTS[0], 1), (ids[0], 1)):
        assert [tuple(choice.token_ids) for choice in complete(prompt, max_tokens=6).choices] == expected[:count]


def test_beams(complete, model):
    expected = model.generate([1, 40, 50], 8, num_beams=2)
    assert tuple(complete([1, 40, 50], {"num_beams": 2}, max_tokens=8).choices[0].token_ids) == expected
    (chunk,) = complete([1, 40, 50], {"num_beams": 2}, max_tokens=8, stream=True)
    assert tuple(chunk.choices[0].token_ids) == expected


def test_seeds_and_n(complete):
    def sampled(**asked):
        answer = complete(["Hello", "W"], {"ignore_eos": True}, temperature=1.5, n=2, **asked)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4 + 2, 4 * 16)
        return [tuple(choice.token_ids) for choice in answer.choices]

    first = sampled(seed=1)
    assert (sampled(seed=1), len(set(first))) == (first, 4)
    assert len({*first, *sampled(seed=-2), *sampled(), *sampled()}) == 16


def test_penalties_and_biases_are_openais(complete, model):
    prompt, made, bias = [1, 40, 50], [], {7: 9.0, 90: 8.5}
    for _ in range(24):
        logits, counts = model.logits(prompt + made)[-1], np.bincount(np.array(made, int), minlength=tiny.VOCAB)
        logits[list(bias)] += list(bias.values())
        made.append(int(np.argmax(logits - 0.6 * counts - 1.5 * (counts > 0))))
    asked = {"max_tokens": 24, "logit_bias": bias, "frequency_penalty": 0.6, "presence_penalty": 1.5}
    assert complete(prompt, {"ignore_eos": True}, **asked).choices[0].token_ids == made
    assert 1 < made.count(7) < 20


def test_min_p_keeps_only_the_likely_tokens(complete, model):
    def sampled(min_p):
        return tuple(complete([1, 9], {"min_p": min_p}, temperature=5, seed=1, max_tokens=8).choices[0].token_ids)

    assert sampled(1) == model.generate([1, 9], 8) != sampled(0)


def test_the_ends_of_top_p_and_top_k_are_as_other_servers_take_them(complete, model):
    def sampled(extra, **body):
        answer = complete([1, 9], {"ignore_eos": True} | extra, max_tokens=12, temperature=5, seed=1, **body)
        return tuple(answer.choices[0].token_ids)

    assert sampled({}, top_p=0) == model.generate([1, 9], 12, eos_token_id=None)
    assert sampled({"top_k": -1}) == sampled({}) != sampled({}, top_p=0)


def test_a_stop_string_never_reaches_the_client(complete):
    free = complete("Hello", {"ignore_eos": True}, max_tokens=60).choices[0].text
    for at in range(5, len(free) - 4, 9):
        stop = free[at : at + 4].replace("\ufffd", "")[:3]
        if len(stop) < 2 or stop not in free:
            continue
        asked = {"max_tokens": 60, "stop": ["never", stop]}
        (choice,) = complete("Hello", {"ignore_eos": True}, **asked).choices
        chunks = [chunk.choices[0] for chunk in complete("Hello", {"ignore_eos": True}, stream=True, **asked)]
        assert choice.text == "".join(chunk.text for chunk in chunks) == free[: free.index(stop)]
        assert choice.finish_reason == chunks[-1].finish_reason == "stop"
    assert choice.text


def _logprobs(model, ids):
    return torch.log_softmax(torch.tensor(model.logits(ids)), -1).numpy()


@pytest.mark.parametrize("length", [1, 5, 257, 300])  # within one chunk of prefill, and across two
def test_echoed_logprobs_are_transformers(complete, model, length):
    prompt = np.random.default_rng(length).integers(4, tiny.VOCAB, length).tolist()
    asked = {"echo": True, "logprobs": 3, "max_tokens": 4, "temperature": 1.2, "seed": 3}
    (choice,) = complete(prompt, {"ignore_eos": True}, **asked).choices
    ids, shown = prompt + choice.token_ids, choice.logprobs
    expected = _logprobs(model, ids)[:-1]
    assert (shown.token_logprobs[0], shown.top_logprobs[0], len(shown.tokens)) == (None, None, length + 4)
    np.testing.assert_allclose(shown.token_logprobs[1:], expected[np.arange(len(expected)), ids[1:]], atol=1e-3)
    tops = [sorted(top.values(), reverse=True)[:3] for top in shown.top_logprobs[1:]]
    np.testing.assert_allclose(tops, -np.sort(-expected)[:, :3], atol=1e-3)

    chunks = [chunk.choices[0] for chunk in complete(prompt, {"ignore_eos": True}, stream=True, **asked)]
    assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == shown.token_logprobs
    assert "".join(chunk.text for chunk in chunks) == choice.text


def test_a_prompt_can_be_scored_alone(complete):
    answer = complete("Hello, world!", echo=True, logprobs=0, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, choice.token_ids, answer.usage.completion_tokens) == ("Hello, world!", [], 0)
    assert len(choice.logprobs.token_logprobs) == answer.usage.prompt_tokens
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[1:]:
        assert choice.text[offset:].startswith(token)


def test_chat_logprobs_and_the_forms_of_a_message(server, model, words):
    parts = [{"type": "text", "text": "Hello"}]
    sent = [{"role": "developer", "content": "W"}, {"role": "user", "content": parts, "tool_calls": None}]
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "user": "someone", "stop": None}
    asked = {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2, "extra_body": IDS}
    (choice,) = server.client.chat.completions.create(model="llama", messages=sent, **asked, **neutral).choices
    meant = [{"role": "system", "content": "W"}, {"role": "user", "content": "Hello"}]
    assert choice.prompt_token_ids == words.apply_chat_template(meant, add_generation_prompt=True, return_dict=False)
    expected = -np.sort(-_logprobs(model, choice.prompt_token_ids + choice.token_ids)[-4:-1])[:, :2]
    tops = [[other.logprob for other in entry.top_logprobs] for entry in choice.logprobs.content]
    np.testing.assert_allclose(tops, expected, atol=1e-3)
    assert [entry.logprob for entry in choice.logprobs.content] == [top[0] for top in tops]


def test_a_history_from_another_server_is_taken_unless_a_tool_call_is_malformed(server):
    def chat(**answer):
        said = {"role": "user", "content": "Hello"}
        messages = [said, {"role": "assistant", "content": "Hi", **answer}, said]
        return server.post("/v1/chat/completions", messages=messages, stream_options={"include_usage": None}, **IDS)

    assert chat(tool_calls=[], annotations=[], refusal=None).json()["choices"] == chat().json()["choices"]
    called = chat(tool_calls=[{"id": "a"}])
    assert (called.status_code, "tool_calls" in called.json()["error"]["message"]) == (400, True)


def test_a_base_url_without_v1_is_told_the_routes(server):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.with_options(base_url=server.root).models.list()


# Each body, the `param` of its error, and the facts that its message must have.
BAD = [
    ({"prompt": [5] * 601}, "prompt", ["601", "limits.max_input_len=600"]),
    ({"prompt": ["a", "é" * 300]}, "prompt", ["Prompt 2 of 2", "601"]),
    ({"prompt": "é" * 100_000}, "prompt", ["over", "maximum context length is 2048 tokens"]),
    ({"max_tokens": 2047}, "max_tokens", ["limits.max_seq_len=2048", "max_tokens=2046"]),
    ({"num_beams": 3}, "num_beams", ["limits.max_beam_width=2"]),
    ({"num_beams": 2, "temperature": 1}, "num_beams", ["temperature=1.0", "temperature=0"]),
    ({"num_beams": 2, "logprobs": 1}, "logprobs", ["num_beams=1"]),
    ({"num_beams": 2, "n": 2}, "n", ["n=2", "beam"]),
    ({"n": 10**12}, None, ["serve.max_queue=256"]),
    ({"prompt": [tiny.VOCAB]}, "prompt", ["331", "330"]),
    ({"prompt": [-1]}, "prompt", ["-1", "330"]),
    ({"prompt": [1, "a"]}, "prompt", ["token ids"]),
    ({"prompt": []}, "prompt", ["empty"]),
    ({"prompt": ""}, "prompt", ["empty"]),
    ({"prompt": None}, "prompt", ["missing"]),
    ({"prompt": "\ud800"}, None, ["JSON"]),
    ({"max_tokens": 0}, "max_tokens", ["max_tokens=0"]),
    ({"max_tokens": "5"}, "max_tokens", ["`str`"]),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens", ["max_completion_tokens"]),
    ({"temperature": -1}, "temperature", ["temperature=-1.0"]),
    ({"top_p": 1.5}, "top_p", ["top_p=1.5"]),
    ({"logprobs": 21}, "logprobs", ["20"]),
    ({"stop": [""]}, "stop", ["empty"]),
    ({"stop": ["a"] * 33}, "stop", ["32"]),
    ({"frequency_penalty": 2.5}, "frequency_penalty", ["frequency_penalty=2.5"]),
    ({"logit_bias": {str(tiny.VOCAB): 1}}, "logit_bias", ["331", "330"]),
    ({"logit_bias": dict.fromkeys(range(2**16 + 1), 1)}, "logit_bias", ["65,537", "65,536"]),
    ({"messages": [{}] * (2**16 + 1)}, "messages", ["65,537", "65,536"]),
    ({"suffix": "end"}, "suffix", ['""']),
    ({"temprature": 1}, "temprature", ["temperature"]),
]


def test_bad_requests_are_refused_by_name_and_disturb_no_other(server, complete, model):
    neighbour = complete([1, 9], {"ignore_eos": True}, max_tokens=120, stream=True)
    for body, param, facts in BAD:
        for stream in (False, True):
            response = requests.post(f"{server.root}/v1/completions", json={"prompt": "a", "stream": stream} | body)
            error = response.json()["error"]
            assert (response.status_code, error["type"]) == (400, "invalid_request_error"), body
            assert error["param"] == param, error
            assert all(fact in error["message"] for fact in facts), error
    for raw in (b"", b"[]", b"{", b"\xff", b'{"prompt":' + b"[" * 100_000):
        assert requests.post(f"{server.root}/v1/completions", data=raw).status_code == 400
    with pytest.raises(openai.BadRequestError, match="image_url"):
        server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": [{"type": "image_url"}]}]
        )
    assert tuple(chunk.choices[0].token_ids[0] for chunk in neighbour) == model.generate([1, 9], 120, eos_token_id=None)


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"max_tokens": 99999}, "max_tokens", "context_length_exceeded"),
        ({"max_completion_tokens": 99999}, "max_completion_tokens", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "é" * 400}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "é" * 90_000}]}, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user"}]}, "messages", "invalid_value"),
        ({"messages": None}, "messages", "invalid_value"),
        ({"temperature": -1}, "temperature", "invalid_value"),
        ({"temperature": "hot"}, "temperature", "invalid_value"),
        ({"num_beams": 3}, "num_beams", "invalid_value"),
        ({"stop": ["a"] * 33}, "stop", "invalid_value"),
        ({"stream_options": {"usage": True}}, "stream_options.usage", "unsupported_parameter"),
        ({"modalities": ["text", "audio"]}, "modalities", "unsupported_parameter"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "invalid_value"),  # it ignores them
        ({"reasoning_effort": "high"}, "reasoning_effort", "unsupported_parameter"),
        ({"web_search_options": {}}, "web_search_options", "unsupported_parameter"),
    ],
)
def test_an_error_names_its_field_and_its_kind(server, body, param, code):
    error = server.post("/v1/chat/completions", **{"messages": HELLO} | body).json()["error"]
    assert (error["param"], error["code"]) == (param, code)


def test_fields_that_cannot_change_the_answer_do_not(server):
    def tokens(**body):
        history = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
        response = server.post("/v1/chat/completions", **{"messages": history, "max_tokens": 8} | IDS | body)
        assert response.ok, response.text
        return response.json()["choices"][0]["token_ids"]

    cached = {"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]}
    harmless = {
        "messages": [cached, {"role": "assistant", "content": "Hi", "parsed": {"a": 1}}, *HELLO],
        "metadata": {"team": "a"},
        "service_tier": "flex",
        "safety_identifier": "a",
        "prompt_cache_key": "a",
        "prompt_cache_retention": "24h",
        "prediction": {"type": "content", "content": "Hi"},
        "modalities": ["text"],
        "stop": "",
        "store": True,
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "max_completion_tokens": 8,
        "stream_options": {"include_obfuscation": False},
    }
    assert tokens(**harmless) == tokens()


def test_the_bytes_of_the_tokens_are_the_answer(server, words):
    asked = {"logprobs": True, "top_logprobs": 1, "max_tokens": 60, "extra_body": IDS | {"ignore_eos": True}}
    (choice,) = server.client.chat.completions.create(model="llama", messages=HELLO, **asked).choices
    spelt = [bytes(entry.bytes or ()) for entry in choice.logprobs.content]
    assert b"".join(spelt).decode(errors="replace") == choice.message.content
    assert any(max(data, default=0) > 127 for data in spelt)
    assert [entry.top_logprobs[0].bytes for entry in choice.logprobs.content] == [list(d) or None for d in spelt]


def test_each_request_is_logged_by_its_id_without_its_text(server):
    secret = "zebra-crossing"
    said = [{"role": "user", "content": secret}]
    ok = server.post("/v1/chat/completions", {"X-Request-Id": "ours-1"}, messages=said, max_tokens=3, stream=True)
    bad = server.post("/v1/completions", {"X-Request-Id": f"not an id {secret}"}, prompt=secret, **{secret: 1})
    lost = requests.get(f"{server.root}/{secret}?q={secret}")
    ids = [response.headers["x-request-id"] for response in (ok, bad, lost)]
    servers.wait_for(lambda: set(ids) <= server.access_log().keys(), seconds=20)
    lines = [server.access_log()[name] for name in ids]
    assert [(line["route"], line["status"], line["error"]) for line in lines] == [
        ("/v1/chat/completions", 200, None),
        ("/v1/completions", 400, "unsupported_parameter"),
        ("other", 404, "unknown_url"),
    ]
    assert (ids[0], lines[0]["output_tokens"]) == ("ours-1", 3)
    assert 0 < lines[0]["ttft_ms"] <= lines[0]["duration_ms"]
    assert secret not in json.dumps(server.access_log())


def test_extreme_settings_do_not_fail_the_engine(server):
    for body in ({"temperature": 5e-324}, {"temperature": 100, "top_k": 10**18, "top_p": 1e-300, "seed": 2**64 - 1}):
        for penalty in (1e-300, 100):
            assert server.post("/v1/completions", prompt="a", repetition_penalty=penalty, logprobs=20, **body).ok


@pytest.mark.long
def test_large_texts_are_tokenized_as_small_ones_are(server, words):
    texts = ["The dog 🦜 sleeps. " * 8000, "Hello, world! " * 12_000]
    with ThreadPoolExecutor() as clients:
        answers = list(clients.map(lambda text: server.post("/tokenize", prompt=text).json(), texts))
    assert answers == [{"tokens": ids, "count": len(ids)} for ids in map(words.encode, texts)]
    assert server.post("/detokenize", tokens=answers[0]["tokens"]).json() == {"prompt": texts[0]}


def test_a_large_body_is_refused_with_or_without_a_length(server):
    for body in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        response = requests.post(f"{server.root}/v1/completions", data=body)
        assert (response.status_code, "serve.max_body_mib=1" in response.json()["error"]["message"]) == (413, True)


def test_models_health_and_metrics(server, complete):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len, server.client.models.retrieve("llama")) == ("llama", 2048, card)
    assert requests.get(f"{server.root}/health").ok
    assert requests.get(f"{server.root}/elsewhere").json()["error"]["type"] == "not_found_error"
    complete([1], max_tokens=1)
    before = server.metrics()
    list(complete([1, 9, 9], {"ignore_eos": True}, max_tokens=5, stream=True))
    gained = {
        'pipeline_requests_total{path="/v1/completions",status="200"}': 1,
        "pipeline_prompt_tokens_total": 3,
        "pipeline_output_tokens_total": 5,
        "pipeline_time_to_first_token_seconds_count": 1,
        "pipeline_request_duration_seconds_count": 1,
        "pipeline_abandoned_requests_total": 0,
    }
    servers.wait_for(lambda: {name: server.metrics()[name] - before[name] for name in gained} == gained, seconds=20)


@pytest.mark.slow
def test_lm_eval_scores_a_local_task_as_its_own_model_does(server, model):
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"text": text, "options": ["dog", "sea", "the capital"], "label": 0} for text in tiny.PROMPTS]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "data"}}
    task |= {"test_split": "test", "doc_to_text": "text"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "label"}
    writing = {"output_type": "generate_until", "doc_to_target": "text"}
    writing["generation_kwargs"] = {"until": ["zz"], "max_gen_toks": 8, "do_sample": False}
    for name, how in (("choosing", choosing), ("writing", writing)):
        Path(f"{name}.yaml").write_text(json.dumps({"task": name} | task | how))
    manager = TaskManager(include_path=".", include_defaults=False)

    def answers(kind, arguments):
        done = lm_eval.simple_evaluate(kind, arguments, ["choosing", "writing"], task_manager=manager, device="cpu")
        return {name: [sample["filtered_resps"] for sample in samples] for name, samples in done["samples"].items()}

    ours = answers("local-completions", {"base_url": f"{server.root}/v1/completions", "max_length": 600})
    theirs = answers("hf", {"pretrained": str(model.path), "dtype": "float32", "add_bos_token": False})
    np.testing.assert_allclose(ours["choosing"], theirs["choosing"], atol=1e-3)
    assert (np.shape(ours["choosing"]), ours["writing"]) == ((4, 3, 2), theirs["writing"])
