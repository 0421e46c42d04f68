"""What the model says about generation is followed: its penalties, its end tokens, and for a server its sampling."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import pipeline
from pipeline.errors import cite
from pipeline.serve.target import resolve_target
from tests import servers, tiny

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
WORK = ("prompts.text=Hello, world", "generation.max_new_tokens=24")
END = 3  # <|end|>, which the tiny model's config does not name


def publish(model, **fields):
    tiny.edit_json(model.path / "generation_config.json", **fields)


def by_transformers(model, prompt_ids):
    """Greedy tokens of a model that is loaded afresh, and so follows the folder's own file."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model.path)
    output = loaded.generate(torch.tensor([prompt_ids]), max_new_tokens=24, do_sample=False)
    return output[0, len(prompt_ids) :].tolist()


def served_generation(*overrides, run=None):
    return resolve_target(run, overrides, [], []).make_plan("run").generation


def sampling_of(generation):
    return {name: getattr(generation, name) for name in SAMPLING}


def test_a_run_follows_the_penalties_as_transformers_does(cli, own_llama):
    (plain,) = cli("run", own_llama.override, *WORK).rows
    unpenalised = Path("outputs/latest").resolve()
    publish(own_llama, repetition_penalty=1.5, suppress_tokens=plain["token_ids"][:1], do_sample=True, **SAMPLING)

    outcome = cli("run", own_llama.override, *WORK, "generation.temperature=0")
    expected = by_transformers(own_llama, plain["prompt_token_ids"])
    assert outcome.rows[0]["token_ids"] == expected != plain["token_ids"]

    engine = outcome.result["stages"]["build"]["path"]
    assert cli("run", f"engine={engine}", *WORK).rows[0]["token_ids"] == expected
    assert cli("replay", unpenalised).rows == [plain]


@pytest.mark.parametrize("stated", ["generation.repetition_penalty=1", "generation_config=false"])
def test_the_user_can_state_otherwise(own_llama, stated):
    publish(own_llama, repetition_penalty=1.5)
    assert pipeline.plan([own_llama.override]).generation.repetition_penalty == 1.5
    assert pipeline.plan([own_llama.override, stated]).generation.repetition_penalty == 1


def test_a_root_config_of_the_users_own_states_otherwise(own_llama):
    publish(own_llama, repetition_penalty=1.5, presence_penalty=0.5)
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("generation:\n  repetition_penalty: 1.0\n")
    generation = pipeline.plan([own_llama.override]).generation
    assert (generation.repetition_penalty, generation.presence_penalty) == (1, 0.5)


def test_only_a_server_that_has_no_run_samples_as_the_file_says(cli, own_llama):
    publish(own_llama, do_sample=True, stop_strings=["User:"], **SAMPLING)
    greedy = {"temperature": 0, "top_k": 0, "top_p": 1}
    result = cli("run", own_llama.override, *WORK).result
    assert sampling_of(pipeline.plan([own_llama.override]).generation) == greedy
    assert sampling_of(served_generation(run=result["run_dir"])) == greedy
    assert sampling_of(served_generation(own_llama.override, "generation.temperature=0")) == greedy
    assert sampling_of(served_generation(own_llama.override, "generation.num_beams=2")) == greedy

    assert sampling_of(served_generation(own_llama.override)) == SAMPLING
    assert sampling_of(served_generation(f"engine={result['stages']['build']['path']}")) == SAMPLING
    assert served_generation(run=result["run_dir"]).stop == ("User:",)


def test_an_export_samples_as_its_server_would_have(cli, own_llama):
    publish(own_llama, do_sample=True, **SAMPLING)
    cli("run", own_llama.override, *WORK)
    cli("export", "outputs/latest", "serve.export_dir=of_run")
    cli("export", own_llama.override, "serve.export_dir=of_settings")
    for export, temperature in (("of_run", 0), ("of_settings", 0.6)):
        generation = served_generation(f"recipe={export}/serve.yaml", f"engine={export}/engine")
        assert generation.temperature == temperature


@pytest.mark.parametrize(
    ("published", "temperature"),
    [({"do_sample": True}, 1), ({"temperature": 0.7}, 0.7), ({"do_sample": False, "temperature": 0.7}, 0), ({}, 0)],
)
def test_what_counts_as_asking_for_sampling(own_llama, published, temperature):
    publish(own_llama, **published)
    assert served_generation(own_llama.override).temperature == temperature


def test_a_field_that_no_setting_follows_is_refused_with_a_fix_that_keeps_the_rest(own_llama):
    publish(own_llama, no_repeat_ngram_size=3, repetition_penalty=1.2)
    with pytest.raises(pipeline.Refused, match="no_repeat_ngram_size") as refusal:
        pipeline.plan([own_llama.override])
    (fix,) = refusal.value.details[0].fixes
    plan = pipeline.plan([own_llama.override, *(cite(key, value) for key, value in fix.items())])
    assert plan.generation.repetition_penalty == 1.2


def test_a_bad_value_is_blamed_on_the_file(refusal, own_llama):
    publish(own_llama, repetition_penalty=-1)
    assert "generation_config.json" in refusal("plan", own_llama.override)


def unflag_as_special(model, content):
    file = model.path / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] != content
    file.write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("special", [True, False])
def test_an_answer_stops_at_the_templates_end_of_turn(cli, own_llama, special):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE.replace("{{ eos_token }}", "<|end|>\n"))
    if not special:
        unflag_as_special(own_llama, "<|end|>")
    (row,) = cli("run", own_llama.override, *WORK, f"generation.logit_bias.{END}=100").rows
    assert (row["token_ids"], row["text"], row["finish_reason"]) == ([END], "", "stop")


def test_a_token_that_closes_only_earlier_turns_does_not_end_an_answer(own_llama):
    """As in gpt-oss, whose <|end|> also closes the reasoning before an answer."""
    template = tiny.TEMPLATE.replace("{{ eos_token }}", "{{ eos_token if loop.last else '<|end|>' }}")
    tiny.save_tokenizer(own_llama.path, chat_template=template)
    assert pipeline.plan([own_llama.override]).engine.end_token_ids == (tiny.EOS,)


def test_a_schema_gets_room_for_a_whole_answer(cli, own_llama):
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=512)
    wanted = {"text": "a long answer, " * 12}
    schema = "generation.json_schema=" + json.dumps({"const": wanted})
    (row,) = cli("run", own_llama.override, "prompts.text=Hello", schema).rows
    assert len(row["token_ids"]) > 64
    assert json.loads(row["text"]) == wanted
    assert pipeline.plan([own_llama.override, schema, "generation.max_new_tokens=64"]).generation.max_new_tokens == 64


def test_ignore_eos_reaches_no_server(cli, refusal, llama):
    cli("run", llama.override, *WORK, "generation.ignore_eos=true")
    assert not served_generation(run="outputs/latest").ignore_eos
    assert not served_generation("recipe=outputs/latest/config.yaml").ignore_eos
    cli("export", "outputs/latest", "serve.export_dir=made")
    assert "ignore_eos: false" in Path("made/serve.yaml").read_text()
    assert "generation.ignore_eos" in refusal("serve", llama.override, "generation.ignore_eos=true")


@pytest.mark.long
def test_a_plain_client_gets_samples_from_a_model_that_asks_for_them(own_llama):
    publish(own_llama, do_sample=True, temperature=2.0)
    with servers.serving(own_llama.override) as server:

        def texts(**more):
            answers = [server.post("/v1/completions", prompt="Hello", max_tokens=16, **more) for _ in range(4)]
            return {answer.json()["choices"][0]["text"] for answer in answers}

        assert len(texts()) > 1
        assert len(texts(temperature=0)) == 1
