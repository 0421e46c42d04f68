"""From a published folder to the files that a Tokenizer is made of, giving AutoTokenizer's ids."""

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

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEKKEN = "tekken.json"
_MORE_TEMPLATES = "additional_chat_templates"
_PROCESSOR_TEMPLATE = "chat_template.json"
_SIDE_FILES = ("config.json", CONFIG, "special_tokens_map.json", "added_tokens.json")
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_REVISION = 2  # of what is remembered of a tokenizer
_END_OF_TEXT = "<|endoftext|>"
_KINDS = {
    "auto_map": dict[str, Any] | list[Any],
    "added_tokens_decoder": dict[str, Any],
    "chat_template": str | dict[str, str] | list[dict[str, str]],
    "tokenizer_class": str,
}


def has_tokenizer(folder: Folder) -> bool:
    return any(name in folder.files for name in (*_VOCABULARIES, _TEKKEN))


def collect_tokenizer_files(folder: Folder, model: ModelSpec, trust_remote_code: bool) -> dict[str, bytes]:
    config = _read_config(folder)
    ranked = model.variant == "glm4" and "tokenizer.model" in folder.files
    if model.family in ("baichuan", "chatglm") and "tokenizer.model" in folder.files and not ranked:
        return _dialect(folder, model, config)
    remote = "AutoTokenizer" in config.get("auto_map", ()) or isinstance(config.get("auto_map"), list)
    if remote and not (trust_remote_code or ranked):
        raise Refused(
            f"The tokenizer of {folder.name} is code that comes with the model. To run it, set "
            "model.trust_remote_code=true; or give another with model.tokenizer."
        )
    if ranked:
        backend, named = _from_ranks(folder, config)
    elif folder.files.isdisjoint(_VOCABULARIES):
        backend, named = _from_tekken(folder)
    else:
        backend, named = (not remote and _direct(folder, config)) or _through_transformers(folder, config, remote)
    templates = _templates(folder, config)
    named |= _other_named(folder, config, templates)
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    kept = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": listed if templates.keys() - {DEFAULT} else templates.get(DEFAULT),
        "split_special_tokens": config.get("split_special_tokens", False),
    }
    return {"tokenizer.json": backend.encode(), CONFIG: json.dumps(kept | named, indent=2).encode()}


def _read_config(folder: Folder) -> dict[str, Any]:
    """Without the fields that are null, as editors and other tools leave them; a null token is a statement."""
    config = {name: value for name, value in folder.json(CONFIG).items() if value is not None or name in _NAMED}
    fields = Fields(config, f"{CONFIG} of {folder.name}")
    for name, kind in _KINDS.items():
        fields.get(name, kind, None)
    return config


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(folder: Folder, config: dict[str, Any]) -> dict[str, str]:
    """By name. Those in files of their own take the place of the config's, and a processor's file comes last."""
    more = {f"{_MORE_TEMPLATES}/{path.name}" for path in (folder.path / _MORE_TEMPLATES).glob("*.jinja")}
    folder = replace(folder, files=folder.files | more)  # a local folder lists only its top level
    found = (re.fullmatch(rf"{_MORE_TEMPLATES}/([^/]+)\.jinja", file) for file in sorted(folder.files))
    files = {DEFAULT: "chat_template.jinja"} | {match[1]: match[0] for match in found if match}
    sources = named_templates({name: folder.text(file) for name, file in files.items()})
    if sources := sources or named_templates(config.get("chat_template")):
        return sources
    processor = Fields(folder.json(_PROCESSOR_TEMPLATE), f"{_PROCESSOR_TEMPLATE} of {folder.name}")
    return named_templates(processor.get("chat_template", _KINDS["chat_template"], None))


def _other_named(folder: Folder, config: dict[str, Any], templates: Mapping[str, str]) -> dict[str, str]:
    """A template is given every token that has a name, such as sep_token. Only those that it prints are kept."""
    stated = config if "added_tokens_decoder" in config else config | folder.json("special_tokens_map.json")
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        stated = stated | (stated[group] if isinstance(stated.get(group), dict) else {})
    printed = set(re.findall(r"\w+_token\b", " ".join(templates.values()))).difference(_NAMED)
    return {name: token for name in sorted(printed) if isinstance(token := _content(stated.get(name)), str)}


def _direct(folder: Folder, config: dict[str, Any]) -> tuple[str, dict[str, str]] | None:
    """The usual cases, in which what transformers would make of tokenizer.json is plain to see."""
    family, kind = folder.json("config.json").get("model_type"), _label(folder, config)
    gpt2 = kind == "GPT2Tokenizer"
    if "tokenizer.json" not in folder.files or family == "qwen2" or not (gpt2 or kind in _GENERIC):
        return None
    backend = folder.json("tokenizer.json")
    stated = config if "added_tokens_decoder" in config else config | folder.json("special_tokens_map.json")
    defaults = dict.fromkeys(_NAMED[:3], _END_OF_TEXT) if gpt2 else {}
    named = {name: token for name in _NAMED if (token := _content((defaults | stated).get(name)))}

    # transformers adds whatever tokens the side files name and tokenizer.json lacks.
    lists = [stated.get(name) or () for name in ("additional_special_tokens", "extra_special_tokens")]
    special = {*named.values(), *(_content(token) for tokens in lists for token in tokens)}
    declared = {*map(_content, config.get("added_tokens_decoder", {}).values()), *folder.json("added_tokens.json")}
    added = {token["content"]: token["special"] for token in backend.get("added_tokens", ())}
    if not all(added.get(token) for token in special) or declared - added.keys():
        return None
    if gpt2 and not _has_own_pattern(backend) and not version("transformers").startswith("4."):
        # From version 5 this class keeps the file's vocabulary but brings its own splitting.
        if backend.get("model", {}).get("type", "BPE") != "BPE":
            return None
        prefix_space = bool(config.get("add_prefix_space"))
        splitting = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
        backend |= {"normalizer": None, "pre_tokenizer": splitting}
    return json.dumps(backend, ensure_ascii=False), named


def _label(folder: Folder, config: dict[str, Any]) -> str:
    usual = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
    label: str = config.get("tokenizer_class") or usual.get(str(folder.json("config.json").get("model_type")), "")
    return label.removesuffix("Fast")


def _steps(backend: dict[str, Any]) -> list[dict[str, Any]]:
    splitter = backend.get("pre_tokenizer") or {}
    steps: list[dict[str, Any]] = splitter.get("pretokenizers", [splitter])
    return steps


def _has_own_pattern(backend: dict[str, Any]) -> bool:
    """Phi-4's and OLMo 2's carry GPT-2's label, but do not split text as GPT-2 does."""
    return any(step.get("type") == "ByteLevel" and step.get("use_regex") is False for step in _steps(backend))


def _is_mislabelled(backend: dict[str, Any], label: str) -> bool:
    """transformers 5 builds a tokenizer from its label, and Llama's class drops a byte-level vocabulary's spaces."""
    if label == "GPT2Tokenizer":
        return _has_own_pattern(backend)
    byte_level = any(step.get("type") == "ByteLevel" for step in _steps(backend))
    return byte_level and label not in ("Qwen2Tokenizer", *_GENERIC)


def _from_tekken(folder: Folder) -> tuple[str, dict[str, str]]:
    """It takes seconds, so it is remembered."""
    question = file_digest(folder.fetch(_TEKKEN))
    if known := memo.recall("tekken", question, tuple[str, dict[str, str]]):
        return known

    from pipeline.models.tokenizer.tekken import convert

    text = folder.text(_TEKKEN)
    try:
        answer = convert(text)
    except Exception as error:  # tokenizers raises a bare Exception
        raise Refused(f"{folder.path / _TEKKEN} cannot be read: {first_line(error)}. Download it again.") from None
    memo.remember("tekken", question, answer)
    return answer


def _through_transformers(folder: Folder, config: dict[str, Any], remote: bool) -> tuple[str, dict[str, str]]:
    """AutoTokenizer's own result. It takes seconds, so it is remembered."""
    vocabulary = next(name for name in _VOCABULARIES if name in folder.files)
    wanted = [vocabulary, *_SIDE_FILES, *(["merges.txt"] if vocabulary == "vocab.json" else [])]
    if remote:
        wanted += [*_VOCABULARIES, *sorted(name for name in folder.files if name.endswith(".py"))]
    digests = {name: file_digest(folder.fetch(name)) for name in wanted if name in folder.files}
    question = (digests, remote, version("transformers"), _REVISION)
    if known := memo.recall("tokenizers", question, tuple[str, dict[str, str]]):
        return known
    backend = folder.json("tokenizer.json")  # this names the fault in a damaged file better than transformers does

    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        as_it_is = not remote and _is_mislabelled(backend, _label(folder, config))
        loader = PreTrainedTokenizerFast if as_it_is else AutoTokenizer
        tokenizer = loader.from_pretrained(folder.path, trust_remote_code=remote)
    except Exception as error:  # transformers raises many kinds, and remote code any
        raise Refused(
            f"The tokenizer of {folder.name} cannot be loaded from {vocabulary}: {first_line(error)}. "
            "Download it again, or give another with model.tokenizer."
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Refused(
            f"The tokenizer of {folder.name} exists only as Python code, so it cannot travel with an engine. "
            "Give model.tokenizer a folder that has a tokenizer.json."
        )
    named = {name: str(token) for name in _NAMED if (token := getattr(tokenizer, name))}
    answer = tokenizer.backend_tokenizer.to_str(), named
    memo.remember("tokenizers", question, answer)
    return answer


def _from_ranks(folder: Folder, config: dict[str, Any]) -> tuple[str, dict[str, str]]:
    from pipeline.models.tokenizer.ranks import glm4_tokenizer

    try:
        special = {_content(token): int(i) for i, token in config.get("added_tokens_decoder", {}).items()}
        backend = glm4_tokenizer(folder.fetch("tokenizer.model").read_bytes(), special)
    except ValueError as error:
        raise Refused(
            f"The tokenizer of {folder.name} is not GLM-4's, whose tokenizer.model has lines of base64 and a rank: "
            f"{first_line(error)}. Download it again, or try model.tokenizer=zai-org/glm-4-9b-chat-hf."
        ) from None
    return backend, {name: token for name in _NAMED if (token := _content(config.get(name)))}


def _dialect(folder: Folder, model: ModelSpec, config: dict[str, Any]) -> dict[str, bytes]:
    added = {_content(token): int(i) for i, token in config.get("added_tokens_decoder", {}).items()}
    kept: dict[str, Any] = {"dialect": model.variant, "added_tokens": added | folder.json("added_tokens.json")}
    if model.family == "baichuan":
        generation = folder.json("generation_config.json")
        kept |= {
            "dialect": "baichuan",
            "added_tokens": {"<unk>": 0, "<s>": 1, "</s>": 2} | kept["added_tokens"],
            "add_bos_token": config.get("add_bos_token", False),
            "add_eos_token": config.get("add_eos_token", False),
            "user_token_id": generation.get("user_token_id"),
            "assistant_token_id": generation.get("assistant_token_id"),
        }
    vocabulary = folder.fetch("tokenizer.model").read_bytes()
    return {"tokenizer.model": vocabulary, CONFIG: json.dumps(kept, indent=2).encode()}
