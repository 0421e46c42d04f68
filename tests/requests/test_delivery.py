"""Every message of a chat reaches the model, or the chat is refused."""

from pathlib import Path

import pytest

import pipeline
from pipeline.models import tokenizer
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.triton.tensors import prepare_requests
from tests import servers, tiny
from tests.models.test_tokenizers import ASSISTANT, only_tekken, our_ids
from tests.problems import only_problem, problems_of
from tests.requests.test_templates import HI, RESULT, calling, message, planned, rendered
from tests.tool_templates import TEMPLATES

TURNS = "{% for m in messages if m.role in ('user', 'assistant') %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}<system>{{ messages[0].content }}{% endif %}" + TURNS  # gpt-oss
LAST_SYSTEM = "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}" + TURNS
STRICT = "{{ raise_exception('System goes first') if 'system' in messages[1:] | map(attribute='role') }}" + FIRST_SYSTEM
# As Mistral NeMo's does, it prints the system message only before a question that ends the chat.
BEFORE_LAST = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{{ messages[0].content + '\\n\\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content }}{% endfor %}"
)
BRIEF, FRENCH, YO = message("system", "Be brief."), message("developer", "Use French."), message("assistant", "Yo")
BOTH = message("system", "Be brief.\n\nUse French.")
CALL = message("assistant", "", tool_calls=calling({}))


def ids_of(model, template, chat, *overrides):
    tiny.save_tokenizer(model.path, chat_template=template)
    return list(planned(model, [{"messages": chat}], *overrides).prompts[0].token_ids)


@pytest.mark.parametrize(
    ("template", "sent", "meant"),
    [
        (FIRST_SYSTEM, [BRIEF, FRENCH, HI], [BOTH, HI]),
        (FIRST_SYSTEM, [BRIEF, HI, YO, FRENCH, HI], [BOTH, HI, YO, HI]),
        (FIRST_SYSTEM, [HI, YO, BRIEF, HI], [BRIEF, HI, YO, HI]),
        (FIRST_SYSTEM, [BRIEF, message("system", "Hi"), HI], [message("system", "Be brief.\n\nHi"), HI]),
        (LAST_SYSTEM, [BRIEF, FRENCH, HI], [BOTH, HI]),
        (STRICT, [BRIEF, FRENCH, HI], [BOTH, HI]),
        (BEFORE_LAST, [BRIEF, HI, RESULT], [message("user", "Be brief.\n\nHi"), RESULT]),
        (tiny.TEMPLATE, [BRIEF, HI, YO, BRIEF, HI], [BRIEF, HI, YO, BRIEF, HI]),
        (TURNS, [message("system", ""), HI, YO | {"reasoning_content": "So"}, HI], [HI, YO, HI]),
    ],
)
def test_instructions_move_only_where_the_template_needs_it(own_llama, template, sent, meant):
    assert ids_of(own_llama, template, sent) == rendered(own_llama, meant)


@pytest.mark.parametrize(
    ("template", "row", "said"),
    [
        (TURNS, {"messages": [BRIEF, HI]}, "message 1 (system)"),
        (TURNS, {"prompt": "Hi", "system": "Hi"}, "message 1 (system)"),
        (FIRST_SYSTEM, {"messages": [HI, RESULT | {"content": ""}]}, "message 2 (tool)"),
        (FIRST_SYSTEM, {"messages": [message("usr", "Hi"), HI]}, "message 1 (usr)"),
        ("{{ messages[-1].content }}", {"messages": [HI, YO, HI]}, "message 1 (user), message 2 (assistant)"),
        (tiny.TEMPLATE, {"messages": [HI, CALL, RESULT]}, "tool call 1 of message 2"),
        (TEMPLATES["harmony"], {"messages": [HI, CALL | {"tool_calls": calling({}) * 2}]}, "tool call 2 of message 2"),
        (tiny.TEMPLATE, {"prompt": "Who?", "documents": [{"text": "Al"}]}, "documents"),
        (tiny.TEMPLATE, {"prompt": "Hi", "tools": [{"name": "f"}]}, "tools"),
        (tiny.TEMPLATE, {"messages": [HI | {"images": ["cat.png"]}]}, "images"),
        (None, {"prompt": "Hi", "system": "Be brief."}, "system message"),
        (None, {"prompt": "Who?", "documents": [{"text": "Al"}]}, "documents"),
    ],
)
def test_what_the_model_would_not_see_is_refused(own_llama, template, row, said):
    tiny.save_tokenizer(own_llama.path, chat_template=template)
    problem = only_problem(problems_of(planned, own_llama, [{"prompt": "Hi"}, row]))
    assert problem.subject in ("Prompt 2 of 2", "p.jsonl")
    assert said in problem.cause


@pytest.mark.parametrize(
    ("template", "settings", "key"),
    [
        (TURNS, ["prompts.system=Be brief."], "prompts.system"),
        (None, ["prompts.system=Be brief."], "prompts.system"),
        (tiny.TEMPLATE, ["prompts.system=Be brief.", "prompts.chat=false"], "prompts.system"),
        ([{"name": "rag", "template": TURNS}], [], "prompts.chat"),
    ],
)
def test_a_setting_that_every_chat_would_lose_is_refused_before_loading(own_llama, template, settings, key):
    tiny.save_tokenizer(own_llama.path, chat_template=template)
    with pytest.raises(pipeline.Refused) as refused, pipeline.load([own_llama.override, *settings]):
        pass
    assert [problem.key for problem in refused.value.details] == [key]


@pytest.mark.long
def test_a_loaded_engine(own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template=FIRST_SYSTEM)
    with pipeline.load([own_llama.override, "generation.max_new_tokens=1"]) as engine:
        (row,) = engine.generate([[BRIEF, FRENCH, HI]])
        assert list(row.prompt_token_ids) == rendered(own_llama, [BOTH, HI])
        with pytest.raises(pipeline.Refused, match=r"message 2 \(tool\)"):
            engine.generate([[HI, RESULT]])
        with pytest.raises(pipeline.Refused, match='"choices"'):
            engine.generate([{"question": "Which?", "choices": ["x", "y"]}])


def test_triton_refuses_too(own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    plan = pipeline.plan([own_llama.override])
    prompts = pipeline.config.settings_of(plan).prompts
    clients = RequestPreprocessor(plan.engine, plan.generation, prompts, tokenizer.from_files(plan.tokenizer_files))
    inputs = {"text_input": [["Who?"]], "chat_template_kwargs": [['{"documents": [{"text": "Al"}]}']]}
    with pytest.raises(pipeline.Refused, match="documents"):
        prepare_requests(inputs, clients, chat=True)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.TEMPLATE.replace("m.content", "m.content | trim")])
def test_the_final_message_is_continued_as_in_transformers(own_llama, template):
    chat = [HI, message("assistant", "It is ")]
    ours = ids_of(own_llama, template, chat, "prompts.template_args.continue_final_message=true")
    assert ours == rendered(own_llama, chat, add_generation_prompt=False, continue_final_message=True)


@pytest.mark.parametrize(
    ("setting", "own", "continues"),
    [
        (True, {}, True),
        (False, {"continue_final_message": True}, True),
        (True, {"continue_final_message": False}, False),
    ],
)
def test_an_answer_continues_the_text_of_a_message_that_was_left_open(own_llama, setting, own, continues):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    row = {"messages": [HI, YO], "chat_template_kwargs": own}
    plan = planned(own_llama, [row], f"prompts.template_args.continue_final_message={setting}")
    assert plan.prompts[0].request(plan.generation).continues_text is continues


def test_built_in_formats_continue_a_message_or_leave_the_turn_closed(family, own_llama):
    chat, going_on = [HI, YO], "prompts.template_args.continue_final_message=true"
    only_tekken(own_llama.path, "v7")
    assert our_ids(own_llama, [chat]) == [[*our_ids(own_llama, [chat], going_on)[0], tiny.EOS]]
    glm = family("chatglm3")
    for setting in (going_on, "prompts.template_args.add_generation_prompt=false"):
        assert our_ids(glm, [chat]) == [[*our_ids(glm, [chat], setting)[0], ASSISTANT]]


def test_a_chatglm_of_unknown_version_is_refused(tmp_path, refused):
    model = tiny.chatglm(tmp_path / "glm", 3)
    tiny.edit_json(model.path / "config.json", _name_or_path="checkpoint-500")
    assert "model.variant=chatglm3" in only_problem(refused(model.override)).sentence()
    assert our_ids(model, ["Hi"], "model.variant=chatglm3")[0][-1] == ASSISTANT


@pytest.mark.long
def test_both_routes_of_a_server(own_llama, tmp_path_factory):
    # Like gpt-oss's, it prints only the first system message, and fails on a default that is no string.
    defaults = "{% for t in tools or [] %}{{ '' + t.function.parameters.get('default', '') }}{% endfor %}"
    first_only = "{% for m in messages if m.role != 'critic' and (m is sameas messages[0] or m.role != 'system') %}"
    template = defaults + TEMPLATES["hermes"].replace("{% for m in messages %}", first_only)
    tiny.save_tokenizer(own_llama.path, chat_template=template)
    env = servers.environment(tmp_path_factory)
    with servers.serving(own_llama.override, "limits.max_seq_len=512", folder=Path.cwd(), env=env) as server:

        def chat(*messages, **more):
            return server.post("/v1/chat/completions", messages=messages, max_tokens=1, return_token_ids=True, **more)

        def prompt_ids(*messages):
            return chat(*messages).json()["choices"][0]["prompt_token_ids"]

        def input_tokens(*items, **more):
            answer = server.post("/v1/responses", input=items, max_output_tokens=16, **more)
            return answer.json()["usage"]["input_tokens"]

        joined = rendered(own_llama, [BOTH, HI])
        assert prompt_ids(BRIEF, FRENCH, HI) == joined
        assert input_tokens(FRENCH, HI, instructions=BRIEF["content"]) == len(joined)
        assert prompt_ids(message("user", "a</s>b")).count(tiny.EOS) == 1

        dropped = chat(HI, message("critic", "No"))
        assert (dropped.status_code, dropped.json()["error"]["param"]) == (400, "messages")

        broken = {'{"x": "a\nb"}': {"x": "a\nb"}, '{"x": "cut': {}, "[1]": {}, '{"x": "\\ud83d"}': {}}
        result = {"type": "function_call_output", "call_id": "1", "output": "4"}
        for written, meant in broken.items():
            expected = rendered(own_llama, [HI, CALL | {"tool_calls": calling(meant)}, RESULT])
            assert prompt_ids(HI, CALL | {"tool_calls": calling(written)}, RESULT) == expected
            call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": written}
            assert input_tokens(HI, call, result) == len(expected)

        good, bad = ({"name": name, "parameters": {"default": value}} for name, value in (("good", ""), ("bad", 1)))
        error = chat(HI, tools=[{"type": "function", "function": each} for each in (good, bad)]).json()["error"]
        assert (error["param"], "tools[1] (bad)" in error["message"]) == ("tools", True)
