"""A run, `load`, a server and an export give a chat template what transformers gives it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import pipeline
from pipeline.models import tokenizer
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.triton.tensors import prepare_requests
from tests import servers, tiny
from tests.tiny import END_OF_TURN, EOS, VOCAB

EVERYTHING = (
    "{{ bos_token }}{{ sep_token }}{{ image_token }}{{ style | tojson(false, 1) if style }}"
    "{% for m in messages %}{{ m | tojson(sort_keys=true) }}{{ eos_token }}{% endfor %}"
    "{% if enable_thinking is false %}no thought{% endif %}"
)
TEMPLATES = {"default": EVERYTHING, "tool_use": "{{ tools | tojson }}" + EVERYTHING, "short": tiny.TEMPLATE}
SETTINGS = ["prompts.system=Say ${x}, 1.10", "prompts.template_args.enable_thinking=false"]
SETTINGS += ["prompts.template_args.style.tone=dry", "generation.max_new_tokens=2"]
ARGS = {"enable_thinking": False, "style": {"tone": "dry"}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments):
    return [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]


SYSTEM, HI = message("system", "Say ${x}, 1.10"), message("user", "Hi")
NAMED = [message("user", "Hi", name="Al", mood={"a": 1}), message("assistant", "Yo", reasoning_content="So"), HI]
RESULT = message("tool", "4", tool_call_id="1")
# What is sent, with its chat_template_kwargs; and the conversation that transformers is given.
CASES = [
    ([HI], {}, [SYSTEM, HI]),
    ([HI], {"enable_thinking": True}, [SYSTEM, HI]),
    ([HI], {"tools": [{"name": "f"}]}, [SYSTEM, HI]),
    ([HI], {"chat_template": "short", "add_generation_prompt": False}, [SYSTEM, HI]),
    (NAMED, {}, [SYSTEM, *NAMED]),
    ([message("developer", "Be brief"), HI], {}, [message("system", "Be brief"), HI]),
    ([message("user", [{"type": "text", "text": t} for t in "ab"], name=None)], {}, [SYSTEM, message("user", "a\nb")]),
    (
        [HI, message("assistant", None, reasoning="So", tool_calls=calling('{"x": 2}')), RESULT],
        {},
        [
            SYSTEM,
            HI,
            message("assistant", "", reasoning="So", tool_calls=calling({"x": 2})),
            RESULT,
        ],
    ),
]
ROWS = [{"messages": sent, "chat_template_kwargs": args} for sent, args, _ in CASES]


def rendered(model, chat, **args):
    auto = AutoTokenizer.from_pretrained(model.path)
    return auto.apply_chat_template(chat, **{"add_generation_prompt": True} | args, return_dict=False)


def planned(model, rows, *overrides):
    Path("p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return pipeline.plan([model.override, "prompts.file=p.jsonl", *overrides])


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    path = Path(shutil.copytree(llama.path, tmp_path_factory.mktemp("templates") / "model"))
    listed = [{"name": name, "template": source} for name, source in TEMPLATES.items()]
    tiny.save_tokenizer(path, chat_template=listed, sep_token="<|end|>", image_token="<|endoftext|>")
    return replace(llama, path=path)


@pytest.fixture(scope="module")
def expected(model):
    return [rendered(model, meant, **ARGS | args) for _, args, meant in CASES]


@pytest.mark.long
def test_a_run_its_replay_and_the_server_of_its_export(cli, model, expected, tmp_path_factory):
    Path("p.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    rows = cli("run", model.override, "prompts.file=p.jsonl", *SETTINGS).rows
    assert [row["prompt_token_ids"] for row in rows] == expected
    assert (rows[1]["chat_template_kwargs"], rows[4]["prompt"][0]["name"]) == ({"enable_thinking": True}, "Al")
    Path("p.jsonl").unlink()
    assert cli("replay", "outputs/latest").rows == rows
    again = pipeline.plan([model.override, "prompts.file=outputs/latest/prompts.jsonl", *SETTINGS])
    assert [list(prompt.token_ids) for prompt in again.prompts] == expected

    cli("export", "outputs/latest", "serve.export_dir=out")
    env = servers.environment(tmp_path_factory)
    with servers.serving("recipe=out/serve.yaml", "engine=out/engine", folder=Path.cwd(), env=env) as server:
        for sent, row in zip(ROWS, rows, strict=True):
            answer = server.post("/v1/chat/completions", **sent, max_tokens=2, return_token_ids=True)
            (choice,) = answer.json()["choices"]
            assert (choice["prompt_token_ids"], choice["message"]["content"]) == (row["prompt_token_ids"], row["text"])
        for sent, said in (
            ({"chat_template_kwargs": {"messages": []}}, "messages in chat_template_kwargs"),
            ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "default, tool_use, short"),
            ({"messages": [message("usr", "Hi")]}, "usr"),
        ):
            refused = server.post("/v1/chat/completions", **{"messages": [HI]} | sent)
            assert (refused.status_code, said in refused.json()["error"]["message"]) == (400, True)


def test_load_takes_the_same_rows_and_can_keep_special_tokens(model, expected):
    auto = AutoTokenizer.from_pretrained(model.path)
    prompt = next([i] for i in range(4, VOCAB) if END_OF_TURN in model.generate([i], 4)[:-1])
    ending = next([i] for i in range(4, VOCAB) if model.generate([i], 4)[-1] == EOS)
    with pipeline.load([model.override, *SETTINGS]) as engine:
        assert [list(row.prompt_token_ids) for row in engine.generate(ROWS)] == expected
        for skip in (True, False):
            marked, ended = engine.generate([prompt, ending], max_new_tokens=4, skip_special_tokens=skip)
            assert ("<|end|>" in marked.text, "</s>" in ended.text) == (not skip, False)
            whole = auto.decode([*prompt, *(t for t in marked.token_ids if t != EOS)], skip_special_tokens=skip)
            assert whole.endswith(marked.text)


def test_tritons_inputs(model, expected):
    plan = pipeline.plan([model.override, *SETTINGS])
    prompts = pipeline.config.settings_of(plan).prompts
    clients = RequestPreprocessor(plan.engine, plan.generation, prompts, tokenizer.from_files(plan.tokenizer_files))
    inputs = {"text_input": [["Hi"]] * 2, "chat_template_kwargs": [[""], ['{"enable_thinking": true}']]}
    made = prepare_requests(inputs | {"skip_special_tokens": [[True], [False]]}, clients, chat=True)
    assert [list(request.token_ids) for request in made] == expected[:2]
    assert [request.generation.skip_special_tokens for request in made] == [True, False]
    with pytest.raises(pipeline.Refused, match="chat_template_kwargs"):
        prepare_requests(inputs, clients, chat=False)


def test_templates_in_files_of_their_own(model, own_llama, expected):
    AutoTokenizer.from_pretrained(model.path).save_pretrained(own_llama.path)
    assert (own_llama.path / "additional_chat_templates/tool_use.jinja").exists()
    assert [list(prompt.token_ids) for prompt in planned(own_llama, ROWS, *SETTINGS).prompts] == expected


def test_a_template_that_knows_the_developer_is_given_that_role(own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template="{{ messages[0].role == 'developer' }}" + tiny.TEMPLATE)
    chat = [message("developer", "Be brief"), HI]
    assert list(planned(own_llama, [{"messages": chat}]).prompts[0].token_ids) == rendered(own_llama, chat)


def test_a_multimodal_template_is_found_and_given_the_parts_that_it_needs(own_llama):
    source = (
        "{% for m in messages %}{{ bos_token + m.role }}{% if m.role == 'system' %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part['text'] }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    )
    tiny.save_tokenizer(own_llama.path)
    (own_llama.path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    parts = [SYSTEM, *(each | {"content": [{"type": "text", "text": each["content"]}]} for each in NAMED)]
    expected = rendered(own_llama, parts, chat_template=source)
    plan = planned(own_llama, [{"messages": parts}, {"messages": [SYSTEM, *NAMED]}])
    assert [list(prompt.token_ids) for prompt in plan.prompts] == [expected] * 2


def test_a_rows_system_message_wins_and_stays_when_the_prompt_is_cut(model):
    rows = [{"system": "Be brief", "prompt": "Hi"}, {"system": "", "prompt": "Hi"}]
    ids = [list(prompt.token_ids) for prompt in planned(model, rows, *SETTINGS).prompts]
    assert ids == [rendered(model, [system, HI], **ARGS) for system in (message("system", "Be brief"), SYSTEM)]
    long = [{"messages": [message("user", "Hi" * 900, name="Al")]}]
    (cut,) = planned(model, long, *SETTINGS, "prompts.overflow=keep_start").prompts
    text = AutoTokenizer.from_pretrained(model.path).decode(cut.token_ids)
    assert cut.dropped_tokens
    assert all(part in text for part in ('"name": "Al"', SYSTEM["content"], "no thought"))


@pytest.mark.parametrize(
    ("template", "row", "setting", "facts"),
    [
        (EVERYTHING, {}, "prompts.template_args.enable_thinkng=false", ["enable_thinkng", "enable_thinking"]),
        (EVERYTHING, {"chat_template_kwargs": {"x": 1}}, "name=x", ["x ", "prompt file"]),
        (EVERYTHING, {"prompt": [message("usr", "Hi")]}, "name=x", ["role", "usr"]),
        (None, {"chat_template_kwargs": {"x": 1}}, "name=x", [" x ", "prompt file"]),
    ],
)
def test_what_reaches_no_template_draws_a_note(own_llama, template, row, setting, facts):
    tiny.save_tokenizer(own_llama.path, chat_template=template)
    (note,) = planned(own_llama, [{"prompt": "Hi"} | row], setting).notes
    assert all(fact in note for fact in facts)
