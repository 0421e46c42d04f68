"""Turns a published folder into the files of a Tokenizer that gives the same ids as AutoTokenizer."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.tokenizer import CONFIG
from pipeline.models.tokenizer.templates import DEFAULT, named_templates
from pipeline.spec.model import ModelSpec
from pipeline.store import memo
from pipeline.store.digests import file_digest
from pipeline.text import first_line

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEKKEN_FILE = "tekken.json"
TEMPLATES_FOLDER = "additional_chat_templates"
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"
_SIDE_FILES = ("config.json", CONFIG, "special_tokens_map.json", "added_tokens.json")
_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
# The class of each model_type, for a config that names no class.
_DEFAULT_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_MEMO_REVISION = 2  # raise it whenever the same files would be converted differently
_FIELD_TYPES = {
    "auto_map": dict[str, Any] | list[Any],
    "added_tokens_decoder": dict[str, Any],
    "chat_template": str | dict[str, str] | list[dict[str, str]],
    "tokenizer_class": str,
}

# The text of a tokenizer.json, and the entries of its config, such as bos_token.
_Converted = tuple[str, dict[str, str]]


def has_tokenizer(folder: Folder) -> bool:
    """Returns whether the folder has a vocabulary in any format that can be read."""
    return any(name in folder.files for name in (*_VOCABULARY_FILES, _TEKKEN_FILE))


def collect_tokenizer_files(folder: Folder, model: ModelSpec, trust_remote_code: bool) -> dict[str, bytes]:
    """Returns the folder's tokenizer as the files, by name, that `from_files` takes. They enter the engine's key.

    Raises Refused if the tokenizer cannot be converted, or is remote code that is not trusted.
    """
    config = _read_config(folder)
    has_model_file = "tokenizer.model" in folder.files
    if has_model_file and model.variant == "glm4":
        tokenizer_json, entries = _convert_glm4(folder, config)
    elif has_model_file and model.family in ("baichuan", "chatglm"):
        return _dialect_files(folder, model, config)
    else:
        tokenizer_json, entries = _convert(folder, config, trust_remote_code)

    templates = _read_templates(folder, config)
    chat_template: object = templates.get(DEFAULT)
    if templates.keys() - {DEFAULT}:
        chat_template = [{"name": name, "template": source} for name, source in templates.items()]

    stored_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": chat_template,
        "split_special_tokens": config.get("split_special_tokens", False),
        **entries,
        **_other_template_tokens(folder, config, templates),
    }
    return {"tokenizer.json": tokenizer_json.encode(), CONFIG: json.dumps(stored_config, indent=2).encode()}


def _convert(folder: Folder, config: dict[str, Any], trust_remote_code: bool) -> _Converted:
    """Returns the folder's tokenizer as a tokenizer.json, and its config's entries. Avoids transformers if it can.

    Raises Refused for remote code, unless `trust_remote_code` is set.
    """
    auto_map = config.get("auto_map", ())
    is_remote_code = "AutoTokenizer" in auto_map or isinstance(auto_map, list)
    if is_remote_code and not trust_remote_code:
        raise Refused(
            f"The tokenizer of {folder.name} is code that comes with the model. To run it, set "
            "model.trust_remote_code=true; or give another with model.tokenizer."
        )
    if folder.files.isdisjoint(_VOCABULARY_FILES):
        return _convert_tekken(folder)
    if not is_remote_code:
        converted = _convert_directly(folder, config)
        if converted:
            return converted
    return _convert_with_transformers(folder, config, is_remote_code)


def _read_config(folder: Folder) -> dict[str, Any]:
    """Returns tokenizer_config.json, after checking its types.

    Null fields, which editors and other tools leave, are dropped. A null token stays: it says that there is none.
    """
    config = {name: value for name, value in folder.json(CONFIG).items() if value is not None or name in _TOKEN_NAMES}
    fields = Fields(config, f"{CONFIG} of {folder.name}")
    for name, field_type in _FIELD_TYPES.items():
        fields.get(name, field_type, None)
    return config


def _with_special_tokens_map(folder: Folder, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config updated from special_tokens_map.json, or unchanged if it lists its own added tokens."""
    if "added_tokens_decoder" in config:
        return config
    return config | folder.json("special_tokens_map.json")


def _token_text(token: Any) -> Any:
    """Returns the text of a token, which a config gives either as a string or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the text, by name, of those of bos_token, eos_token, unk_token and pad_token that the config has."""
    tokens = {name: _token_text(config.get(name)) for name in _TOKEN_NAMES}
    return {name: token for name, token in tokens.items() if token}


def _added_token_ids(config: Mapping[str, Any]) -> dict[str, int]:
    """Returns the id of each token in the config's `added_tokens_decoder`, by the token's text."""
    return {_token_text(token): int(token_id) for token_id, token in config.get("added_tokens_decoder", {}).items()}


def _read_templates(folder: Folder, config: dict[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name: from .jinja files, or else from the config, or else from a processor."""
    templates = _read_template_files(folder) or named_templates(config.get("chat_template"))
    if templates:
        return templates
    processor = Fields(folder.json(_PROCESSOR_TEMPLATE_FILE), f"{_PROCESSOR_TEMPLATE_FILE} of {folder.name}")
    return named_templates(processor.get("chat_template", _FIELD_TYPES["chat_template"], None))


def _read_template_files(folder: Folder) -> dict[str, str]:
    """Returns the chat templates, by name, that are in .jinja files of their own."""
    # A local folder lists only its top level.
    nested = {f"{TEMPLATES_FOLDER}/{path.name}" for path in (folder.path / TEMPLATES_FOLDER).glob("*.jinja")}
    folder = replace(folder, files=folder.files | nested)

    files = {DEFAULT: "chat_template.jinja"}
    for file in sorted(folder.files):
        match = re.fullmatch(rf"{TEMPLATES_FOLDER}/([^/]+)\.jinja", file)
        if match:
            files[match[1]] = file
    return named_templates({name: folder.text(file) for name, file in files.items()})


def _other_template_tokens(folder: Folder, config: dict[str, Any], templates: Mapping[str, str]) -> dict[str, str]:
    """Returns the other named tokens, such as sep_token, that the templates mention. transformers passes them all."""
    stated = _with_special_tokens_map(folder, config)
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(stated.get(group), dict):
            stated = stated | stated[group]

    mentioned = set(re.findall(r"\w+_token\b", " ".join(templates.values())))
    tokens = {name: _token_text(stated.get(name)) for name in sorted(mentioned.difference(_TOKEN_NAMES))}
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _convert_directly(folder: Folder, config: dict[str, Any]) -> _Converted | None:
    """Returns the tokenizer.json and the named tokens that transformers would give, without importing transformers.

    Returns None for an unusual tokenizer, which only transformers can convert.
    """
    model_type = folder.json("config.json").get("model_type")
    tokenizer_class = _tokenizer_class(folder, config)
    is_gpt2 = tokenizer_class == "GPT2Tokenizer"
    is_simple_class = is_gpt2 or tokenizer_class in _GENERIC_CLASSES
    # For qwen2, transformers may override the class that the config names.
    if "tokenizer.json" not in folder.files or model_type == "qwen2" or not is_simple_class:
        return None

    tokenizer = folder.json("tokenizer.json")
    stated = _with_special_tokens_map(folder, config)
    named_tokens = _named_tokens(_GPT2_TOKENS | stated if is_gpt2 else stated)

    special_tokens = set(named_tokens.values())
    for name in ("additional_special_tokens", "extra_special_tokens"):
        special_tokens.update(map(_token_text, stated.get(name) or ()))
    added_tokens = set(map(_token_text, config.get("added_tokens_decoder", {}).values()))
    added_tokens.update(folder.json("added_tokens.json"))
    if not _has_added_tokens(tokenizer, special_tokens, added_tokens):  # transformers would add the missing ones
        return None

    splits_like_gpt2 = is_gpt2 and not _has_own_pattern(tokenizer)
    if splits_like_gpt2 and not version("transformers").startswith("4."):
        # From version 5 this class keeps the file's vocabulary but brings its own splitting.
        if tokenizer.get("model", {}).get("type", "BPE") != "BPE":
            return None
        prefix_space = bool(config.get("add_prefix_space"))
        pre_tokenizer = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
        tokenizer |= {"normalizer": None, "pre_tokenizer": pre_tokenizer}
    return json.dumps(tokenizer, ensure_ascii=False), named_tokens


def _has_added_tokens(tokenizer: dict[str, Any], special_tokens: set[str], added_tokens: set[str]) -> bool:
    """Returns whether a tokenizer.json has all these among its added tokens, with the special ones marked as such."""
    is_special = {token["content"]: token["special"] for token in tokenizer.get("added_tokens", ())}
    return all(is_special.get(token) for token in special_tokens) and added_tokens <= is_special.keys()


def _tokenizer_class(folder: Folder, config: dict[str, Any]) -> str:
    """Returns the name, without "Fast", of the class that transformers would choose, or "" if that is not known."""
    name: str | None = config.get("tokenizer_class")
    if not name:
        name = _DEFAULT_CLASSES.get(str(folder.json("config.json").get("model_type")), "")
    return name.removesuffix("Fast")


def _byte_level_steps(tokenizer: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the ByteLevel steps of a tokenizer.json's pre-tokenizer."""
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    return [step for step in steps if step.get("type") == "ByteLevel"]


def _has_own_pattern(tokenizer: dict[str, Any]) -> bool:
    """Returns whether a tokenizer.json splits text unlike GPT-2. Phi-4's and OLMo 2's do, but name GPT-2's class."""
    return any(step.get("use_regex") is False for step in _byte_level_steps(tokenizer))


def _names_wrong_class(tokenizer: dict[str, Any], tokenizer_class: str) -> bool:
    """Returns whether this class would split text unlike the tokenizer.json.

    transformers 5 builds a tokenizer from its class, and Llama's class drops a byte-level vocabulary's spaces.
    """
    if tokenizer_class == "GPT2Tokenizer":
        return _has_own_pattern(tokenizer)
    return bool(_byte_level_steps(tokenizer)) and tokenizer_class not in ("Qwen2Tokenizer", *_GENERIC_CLASSES)


def _convert_tekken(folder: Folder) -> _Converted:
    """Returns tekken.json as a tokenizer.json, and its config's entries. The result is cached on disk."""
    key = file_digest(folder.fetch(_TEKKEN_FILE))
    remembered = memo.recall("tekken", key, tuple[str, dict[str, str]])
    if remembered:
        return remembered

    from pipeline.models.tokenizer.tekken import convert

    text = folder.text(_TEKKEN_FILE)
    try:
        converted = convert(text)
    except Exception as error:  # tokenizers raises a bare Exception
        raise Refused(f"{folder.path / _TEKKEN_FILE} cannot be read: {first_line(error)}. Download it again.") from None
    memo.remember("tekken", key, converted)
    return converted


def _convert_with_transformers(folder: Folder, config: dict[str, Any], is_remote_code: bool) -> _Converted:
    """Returns the tokenizer.json and the named tokens that transformers gives.

    Importing transformers takes seconds, so the result is cached on disk.
    """
    vocabulary_file = next(name for name in _VOCABULARY_FILES if name in folder.files)
    files = [vocabulary_file, *_SIDE_FILES]
    if vocabulary_file == "vocab.json":
        files.append("merges.txt")
    if is_remote_code:
        files += [*_VOCABULARY_FILES, *sorted(name for name in folder.files if name.endswith(".py"))]
    digests = {name: file_digest(folder.fetch(name)) for name in files if name in folder.files}

    key = (digests, is_remote_code, version("transformers"), _MEMO_REVISION)
    remembered = memo.recall("tokenizers", key, tuple[str, dict[str, str]])
    if remembered:
        return remembered

    tokenizer = _load_with_transformers(folder, config, vocabulary_file, is_remote_code)
    named_tokens = {name: str(getattr(tokenizer, name)) for name in _TOKEN_NAMES if getattr(tokenizer, name)}
    converted = (tokenizer.backend_tokenizer.to_str(), named_tokens)
    memo.remember("tokenizers", key, converted)
    return converted


def _load_with_transformers(folder: Folder, config: dict[str, Any], vocabulary_file: str, is_remote_code: bool) -> Any:
    """Returns transformers' fast tokenizer for the folder. Raises Refused if there is none."""
    published = folder.json("tokenizer.json")  # this names the fault in a damaged file better than transformers does

    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        ignores_class = not is_remote_code and _names_wrong_class(published, _tokenizer_class(folder, config))
        loader = PreTrainedTokenizerFast if ignores_class else AutoTokenizer
        tokenizer = loader.from_pretrained(folder.path, trust_remote_code=is_remote_code)
    except Exception as error:  # transformers raises many kinds, and remote code any
        raise Refused(
            f"The tokenizer of {folder.name} cannot be loaded from {vocabulary_file}: {first_line(error)}. "
            "Download it again, or give another with model.tokenizer."
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Refused(
            f"The tokenizer of {folder.name} exists only as Python code, so it cannot be stored with an engine. "
            "Give model.tokenizer a folder that has a tokenizer.json."
        )
    return tokenizer


def _convert_glm4(folder: Folder, config: dict[str, Any]) -> _Converted:
    """Returns GLM-4's tokenizer.model, which is in tiktoken's format, as a tokenizer.json, and its named tokens."""
    from pipeline.models.tokenizer.ranks import glm4_tokenizer_json

    try:
        special_ids = _added_token_ids(config)
        tokenizer_json = glm4_tokenizer_json(folder.fetch("tokenizer.model").read_bytes(), special_ids)
    except ValueError as error:
        raise Refused(
            f"The tokenizer of {folder.name} is not GLM-4's, whose tokenizer.model has lines of base64 and a rank: "
            f"{first_line(error)}. Download it again, or try model.tokenizer=zai-org/glm-4-9b-chat-hf."
        ) from None
    return tokenizer_json, _named_tokens(config)


def _dialect_files(folder: Folder, model: ModelSpec, config: dict[str, Any]) -> dict[str, bytes]:
    """Returns the files of Baichuan's or ChatGLM's SentencePiece tokenizer."""
    added_tokens = _added_token_ids(config) | folder.json("added_tokens.json")
    stored_config: dict[str, Any] = {"dialect": model.variant, "added_tokens": added_tokens}
    if model.family == "baichuan":
        generation_config = folder.json("generation_config.json")
        stored_config = {
            "dialect": "baichuan",
            "added_tokens": {"<unk>": 0, "<s>": 1, "</s>": 2} | added_tokens,
            "add_bos_token": config.get("add_bos_token", False),
            "add_eos_token": config.get("add_eos_token", False),
            "user_token_id": generation_config.get("user_token_id"),
            "assistant_token_id": generation_config.get("assistant_token_id"),
        }
    vocabulary = folder.fetch("tokenizer.model").read_bytes()
    return {"tokenizer.model": vocabulary, CONFIG: json.dumps(stored_config, indent=2).encode()}
