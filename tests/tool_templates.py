"""Small chat templates that write calls as each family's does, and tiny models that have them."""

import json

from tokenizers import AddedToken, Tokenizer

from tests import tiny

_TOOLS = "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
_OTHERS = "{% for m in messages %}{% if m.role != 'assistant' %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% else %}"
_TURN = "<assistant>BODY{{ eos_token }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
_EACH = "{% for c in m.tool_calls or [] %}{% set name, json = c.function.name, c.function.arguments | tojson %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}"


def template(body):
    return _TOOLS + _OTHERS + _TURN.replace("BODY", body)


_HERMES = (
    "{{ m.content }}" + _EACH + "{{ '\\n' if m.content or not loop.first }}"
    '<tool_call>\n{"name": "{{ name }}", "arguments": {{ json }}}\n</tool_call>{% endfor %}'
)
_THOUGHT = "{% if m.reasoning_content %}OPEN{{ m.reasoning_content }}CLOSE{% endif %}"
TEMPLATES = {
    "hermes": template(_HERMES),
    "thinking": template(_THOUGHT.replace("OPEN", "<think>\n").replace("CLOSE", "\n</think>\n\n") + _HERMES)
    + "{% if add_generation_prompt %}{{ prefill }}{% endif %}",
    "llama": template(
        "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
        + _EACH
        + '{"name": "{{ name }}", "parameters": {{ json }}}{% else %}{{ m.content }}{% endfor %}'
    ),
    "mistral_list": template(
        "{{ m.content }}" + _EACH + _NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
        '{"name": "{{ name }}", "arguments": {{ json }}, "id": "{{ c.id }}"}{{ "]" if loop.last }}{% endfor %}'
    ),
    "mistral_args": template(
        _THOUGHT.replace("OPEN", "[THINK]").replace("CLOSE", "[/THINK]")
        + "{{ m.content }}"
        + _EACH
        + _NINE
        + "[TOOL_CALLS]{{ name }}[ARGS]{{ json }}{% endfor %}"
    ),
    "harmony": template(
        _THOUGHT.replace("OPEN", "<|channel|>analysis<|message|>").replace("CLOSE", "<|end|><|start|>assistant")
        + _EACH
        + "{% if loop.first %} to=functions.{{ name }}<|channel|>commentary json<|message|>{{ json }}{% endif %}"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endfor %}"
    ),
}
MARKERS = {
    "hermes": ["<tool_call>", "</tool_call>"],
    "thinking": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "llama": ["<|python_tag|>"],
    "mistral_list": ["[TOOL_CALLS]"],
    "mistral_args": ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    "harmony": ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>", "<|end|>"],
}


def tokenizer_files(source, markers=(), *, special=False):
    """The tiny tokenizer with this template, and a token for each marker."""
    made = Tokenizer.from_str(tiny._bpe())
    made.add_tokens([AddedToken(marker, special=special, normalized=False) for marker in markers])
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    return {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


def add_tools(model_path, name):
    """Its markers are then several plain tokens each."""
    tiny.save_tokenizer(model_path, chat_template=TEMPLATES[name])
