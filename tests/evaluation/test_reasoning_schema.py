"""With a JSON schema and a reasoning model, a run gives the answers that its server will."""

import json
from pathlib import Path

import pytest

import pipeline
from pipeline.api.replay import replay
from pipeline.requests.builder import RequestBuilder
from pipeline.spec.work import Generation, Prompt
from pipeline.stages.runner import make_completion
from tests import tiny
from tests.problems import find_problem
from tests.requests.test_tools import HI, REASONING, SPELLINGS, files_of, said, turn, validator_of, written
from tests.servers import serving

pytestmark = pytest.mark.long

ANSWER = {"team": "shipping"}
SCHEMA = json.dumps({"const": ANSWER})
SETTINGS = ("prompts.file=rows.jsonl", "generation.json_schema=schema.json", "evaluate.parity=false")


def make_reasoning(model):
    """Gives the model a template that opens reasoning. Returns the override that makes it close that soon."""
    tiny.save_tokenizer(model.path, chat_template=tiny.TEMPLATE + "<think>")
    file = model.path / "tokenizer.json"
    file.write_text(file.read_text().replace("<|endoftext|>", "<think>").replace("<|end|>", "</think>"))
    closing = json.loads(file.read_text())["model"]["vocab"]["</think>"]
    Path("schema.json").write_text(SCHEMA)
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": each, "expected": ANSWER}) + "\n" for each in "ABC"))
    # The penalty moves greedy decoding through the likeliest tokens, until it comes to the marker.
    return [f"generation.logit_bias.{closing}=2", "generation.presence_penalty=2"]


def test_a_run_and_an_engine_give_the_tokens_of_the_server(cli, refused, own_llama):
    settings = [own_llama.override, *SETTINGS, *make_reasoning(own_llama), "evaluate.speed=false"]
    outcome = cli(*settings)
    rows = outcome.rows
    assert outcome.result["metrics"]["score.exact"] == 1
    assert [json.loads(row["text"]) for row in rows] == [ANSWER] * 3
    assert any(row.get("reasoning") for row in rows)
    run = Path("outputs/latest").resolve()

    with serving(run) as server:
        for row in rows:
            messages = [{"role": "user", "content": row["prompt"]}]
            reply = server.post("/v1/chat/completions", messages=messages, max_tokens=100, return_token_ids=True)
            (choice,) = reply.json()["choices"]
            assert choice["token_ids"] == row["token_ids"]
            assert choice["message"]["content"] == row["text"]
            assert choice["message"].get("reasoning_content") == row.get("reasoning")
        cli("verify", run, server.where["url"])

    assert find_problem(refused("export", run, "serve=triton"), key="serve.name").fixes == ({"serve": "openai"},)

    with pipeline.load(settings) as engine:
        answers = engine.generate(list("ABC"))
    assert [(list(each.token_ids), each.text) for each in answers] == [(row["token_ids"], row["text"]) for row in rows]

    tiny.edit_json(run / "plan.json", reasons_before_schema=False)  # as an earlier release's record reads
    assert list(replay(run).differences) == ["reasoning before the JSON"]
    tiny.edit_json(run / "result.json", status="interrupted")
    assert "replay" in cli("resume", run, code=2).err


def test_the_default_length_has_room_for_reasoning(own_llama):
    make_reasoning(own_llama)
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=8192)
    plan = pipeline.plan([own_llama.override, *SETTINGS])
    assert (plan.generation.max_new_tokens, plan.needs_whole_answers) == (4096, True)
    assert pipeline.plan([own_llama.override, *SETTINGS, "prompts.chat=false"]).generation.max_new_tokens == 1024


@pytest.mark.parametrize("backend", ["onnxruntime", "vllm"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", REASONING)
def test_a_rows_text_is_only_the_json(name, spelling, backend):
    served = turn(name, spelling, (), json_schema=SCHEMA)
    builder = RequestBuilder(validator_of(files_of(name, spelling), backend))
    prompt = Prompt(HI, served.request.token_ids, templated=True)
    generation = Generation(400, json_schema=SCHEMA)
    assert builder.request(prompt, generation).grammar == (None if backend == "vllm" else served.request.grammar)

    script = written(name, reasoning_content="Hm", content=json.dumps(ANSWER))
    _, output = said(served._replace(request=prompt.request(Generation(400))), name, spelling, script)
    row = builder.separate_json(prompt, generation, make_completion(0, prompt, output))
    assert (json.loads(row.text), row.reasoning) == (ANSWER, "Hm")
