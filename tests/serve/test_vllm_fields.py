"""vLLM's request fields on a real server, against transformers."""

import pytest
import transformers

import pipeline
from pipeline.config.schema import PromptSettings
from pipeline.models import tokenizer
from pipeline.serve.errors import BadRequest
from pipeline.serve.openai.structured_outputs import resolve_structured_outputs
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import Generation
from tests import agent, servers, tiny
from tests.hosts import wait_for

PROMPT = [1, 9, 33, 71]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return agent.tool_model(llama, tmp_path_factory.mktemp("model"), positions=256)


@pytest.fixture(scope="module")
def words(model):
    return transformers.AutoTokenizer.from_pretrained(model.path)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("fields"), servers.environment(tmp_path_factory)
    with servers.serving(model.override, "speculate=ngram", folder=folder, env=env) as server:
        yield server


def choices(server, **body):
    route, body = ("chat/completions", body) if "messages" in body else ("completions", {"prompt": PROMPT} | body)
    response = server.post(f"/v1/{route}", **{"return_token_ids": True, "max_tokens": 12} | body)
    assert response.ok, response.text
    return response.json()["choices"]


@pytest.mark.long
def test_stop_token_ids_and_min_tokens_give_the_tokens_of_transformers(server, model, words):
    end = model.generate(PROMPT, 12, eos_token_id=None)[2]
    ends, lengths = [end, tiny.EOS, tiny.END_OF_TURN], set()
    for least in (0, 2, 3, 8):
        expected = model.generate(PROMPT, 12, eos_token_id=ends, min_new_tokens=least)
        (choice,) = choices(server, stop_token_ids=[end], min_tokens=least)
        assert tuple(choice["token_ids"]) == expected
        lengths.add(len(expected))
    assert len(lengths) > 1

    plain, kept = (
        choices(server, stop_token_ids=[end], ignore_eos=True, include_stop_str_in_output=keep)[0]
        for keep in (False, True)
    )
    assert (plain["token_ids"][-1], plain["finish_reason"]) == (end, "stop")
    assert (plain["text"], kept["text"]) == (words.decode(plain["token_ids"][:-1]), words.decode(plain["token_ids"]))


@pytest.mark.long
def test_min_tokens_holds_back_an_end_token_that_is_far_ahead(server):
    (choice,) = choices(server, min_tokens=5, logit_bias={tiny.EOS: 100})
    assert (choice["token_ids"].index(tiny.EOS), choice["finish_reason"]) == (5, "stop")


@pytest.mark.long
def test_a_truncated_prompt_is_what_the_model_reads(server, model, words):
    long = list(range(5, 105)) * 4
    for fields, kept in [
        ({"truncate_prompt_tokens": 7}, long[-7:]),
        ({"truncate_prompt_tokens": 7, "truncation_side": "right"}, long[:7]),
        ({"truncate_prompt_tokens": -1}, long[-(256 - 12) :]),
    ]:
        (choice,) = choices(server, prompt=long, **fields)
        assert (choice["prompt_token_ids"], tuple(choice["token_ids"])) == (kept, model.generate(kept, 12))

    (choice,) = choices(server, prompt="word " * 9000 + "end", truncate_prompt_tokens=9, echo=True)
    assert choice["prompt_token_ids"] == words.encode("word " * 9000 + "end")[-9:]
    assert len(choice["text"]) < 200


@pytest.mark.long
@pytest.mark.parametrize("fields", [{}, {"continue_final_message": True}])
def test_a_chats_prompt_ends_as_in_transformers(server, words, fields):
    chat, fields = [*HELLO, {"role": "assistant", "content": "It is"}], fields | {"add_generation_prompt": False}
    (choice,) = choices(server, messages=chat, **fields)
    assert choice["prompt_token_ids"] == words.apply_chat_template(chat, return_dict=False, **fields)


@pytest.mark.long
def test_a_rank_tells_reasoning_from_the_answer(server, words):
    asked = {"messages": HELLO, "logit_bias": {words.convert_tokens_to_ids("7"): 100}, "stop": "77"}
    assert len(choices(server, **asked)[0]["token_ids"]) == 2
    (choice,) = choices(server, reasoning_effort="low", **asked)
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("7" * 12, "length")


@pytest.mark.long
def test_several_answers_differ_unless_the_client_asks_for_greedy_ones(server):
    def distinct(**body):
        return len({tuple(choice["token_ids"]) for choice in choices(server, n=3, seed=1, **body)})

    assert (distinct(top_p=0.9), distinct(), distinct(top_p=0.9, temperature=0)) == (3, 3, 1)


@pytest.mark.long
def test_the_access_log_names_the_refused_field(server):
    response = server.post("/v1/completions", prompt="a", stream_options={"unheard_of": True})
    request = response.headers["x-request-id"]
    wait_for(lambda: request in server.access_log())
    assert server.access_log()[request]["param"] == "stream_options.unheard_of"


SAMPLING = Generation(temperature=0.6, top_p=0.8, top_k=20, repetition_penalty=1.1, seed=1)


@pytest.mark.parametrize(
    ("defaults", "asked", "expected"),
    [
        (SAMPLING, {}, (0.6, 0.8, 20, 1.1)),
        (SAMPLING, {"temperature": 0}, (0, 0.8, 20, 1.1)),
        (SAMPLING, {"top_p": 1, "top_k": 0, "repetition_penalty": 1, "n": 2}, (0.6, 1, 0, 1)),
        (Generation(), {"top_p": 1, "top_k": 1, "n": 1}, (0, 1, 1, 1)),
        (Generation(), {"top_k": 40}, (1, 1, 40, 1)),
        (Generation(), {"top_p": 0.9, "temperature": 0}, (0, 0.9, 0, 1)),
    ],
)
def test_a_stated_field_wins_and_an_omitted_one_takes_the_default(llama, defaults, asked, expected):
    plan = pipeline.plan([llama.override])
    clients = RequestPreprocessor(plan.engine, defaults, PromptSettings(), tokenizer.from_files(plan.tokenizer_files))
    got = clients.prepare("Hi", asked, chat=False).generation
    assert (got.temperature, got.top_p, got.top_k, got.repetition_penalty) == expected


@pytest.mark.parametrize("backend", ["trtllm", "trtllm_torch"])
def test_tensorrt_llm_refuses_what_only_our_sampler_does(llama, backend):
    plan = pipeline.plan([llama.override, f"backend={backend}", "hardware=h100"])
    clients = RequestPreprocessor(
        plan.engine, Generation(), PromptSettings(), tokenizer.from_files(plan.tokenizer_files)
    )
    for asked, field in [
        ({"min_tokens": 2}, "min_tokens"),
        (resolve_structured_outputs({"guided_regex": "a"}), "guided_regex"),
    ]:
        with pytest.raises(BadRequest, match=f"backend={backend}") as refusal:
            clients.prepare("Hi", asked, chat=False)
        assert refusal.value.param == field
