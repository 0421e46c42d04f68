"""Chooses vLLM's tool call and reasoning parsers from what a chat template writes.

The template decides, and not the architecture: Qwen3 and Qwen3-Coder share one, but write calls differently.
"""

from pipeline.backends.vllm.arguments import Flags
from pipeline.errors import Refused
from pipeline.models.tokenizer import Tokenizer
from pipeline.spec.work import Message

# The first parser is taken whose texts are all in the template.
_TOOL_PARSERS = {
    "openai": ("<|channel|>", "functions."),
    "minimax_m2": ("<minimax:tool_call>",),
    "kimi_k2": ("<|tool_calls_section_begin|>",),
    "gemma4": ("<|tool_call>",),
    "mistral": ("[TOOL_CALLS]",),
    "glm45": ("<tool_call>", "<arg_key>"),
    "qwen3_coder": ("<tool_call>", "<function="),
    "hermes": ("<tool_call>", '"arguments"'),
    "llama3_json": ("<|start_header_id|>", '"parameters"'),
}
_THINK = "<think>"


def parser_flags(tokenizer: Tokenizer) -> Flags:
    """Returns the flags that parse the model's tool calls and its reasoning, where their formats are known."""
    source = "".join(template.source for template in tokenizer.templates.values()).replace('\\"', '"')
    flags: Flags = {}
    tool_parser = next((name for name, texts in _TOOL_PARSERS.items() if all(text in source for text in texts)), None)
    if tool_parser:
        flags["enable-auto-tool-choice"] = True
        flags["tool-call-parser"] = tool_parser
    reasoning_parser = _reasoning_parser(tokenizer, source, tool_parser)
    if reasoning_parser:
        flags["reasoning-parser"] = reasoning_parser
    return flags


def _reasoning_parser(tokenizer: Tokenizer, source: str, tool_parser: str | None) -> str | None:
    """Returns the parser for a model that reasons in <think> tags, or None. vLLM chooses gpt-oss's by itself.

    The tag alone is not enough. Some templates keep it for a model that never reasons, and a parser would then take
    every answer for reasoning.
    """
    if _THINK not in source or len(tokenizer.encode(_THINK, add_special_tokens=False)) != 1:
        return None
    if "enable_thinking" in source:
        return "glm45" if tool_parser == "glm45" else "qwen3"
    try:
        prompt = tokenizer.chat_text((Message("user", "Hello"),))
    except Refused:
        return None
    if not prompt.rstrip().endswith(_THINK):
        return None
    return "minimax_m2" if tool_parser == "minimax_m2" else "deepseek_r1"
