"""From a published folder to the files that a Tokenizer is made of, giving AutoTokenizer's ids."""

import json
from importlib.metadata import version
from typing import Any

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.tokenizer import CONFIG
from pipeline.spec.model import ModelSpec
from pipeline.store import memo
from pipeline.store.digests import file_digest
from pipeline.text import first_line

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SIDE_FILES = ("config.json", CONFIG, "special_tokens_map.json", "added_tokens.json")
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_END_OF_TEXT = "<|endoftext|>"
_KINDS = {
    "auto_map": dict[str, Any] | list[Any],
    "added_tokens_decoder": dict[str, Any],
    "chat_template": str | dict[str, str] | list[dict[str, str]],
    "tokenizer_class": str,
}


def has_tokenizer(folder: Folder) -> bool:
    return any(name in folder.files for name in _VOCABULARIES)


def collect(folder: Folder, model: ModelSpec, trust_remote_code: bool) -> dict[str, bytes]:
    config = _read_config(folder)
    if model.family in ("baichuan", "chatglm") and "tokenizer.model" in folder.files:
        return _dialect(folder, model, config)
    remote = "AutoTokenizer" in config.get("auto_map", ()) or isinstance(config.get("auto_map"), list)
    if remote and not trust_remote_code:
        raise Refused(
            f"The tokenizer of {folder.name} is code that comes with the model. To run it, set "
            "model.trust_remote_code=true; or give another with model.tokenizer."
        )
    backend, named = (not remote and _direct(folder, config)) or _through_transformers(folder, remote)
    kept = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": _template(folder, config),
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


def _template(folder: Folder, config: dict[str, Any]) -> str | None:
    template = folder.text("chat_template.jinja") or config.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _direct(folder: Folder, config: dict[str, Any]) -> tuple[str, dict[str, str]] | None:
    """The usual cases, in which what transformers would make of tokenizer.json is plain to see."""
    family = folder.json("config.json").get("model_type")
    kind = config.get("tokenizer_class") or {"gpt2": "GPT2Tokenizer"}.get(str(family), "")
    gpt2 = kind.removesuffix("Fast") == "GPT2Tokenizer"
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
    if gpt2 and not version("transformers").startswith("4."):
        # From version 5 this class keeps the file's vocabulary but brings its own splitting.
        if backend.get("model", {}).get("type", "BPE") != "BPE":
            return None
        prefix_space = bool(config.get("add_prefix_space"))
        splitting = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
        backend |= {"normalizer": None, "pre_tokenizer": splitting}
    return json.dumps(backend, ensure_ascii=False), named


def _through_transformers(folder: Folder, remote: bool) -> tuple[str, dict[str, str]]:
    """AutoTokenizer's own result. It takes seconds, so it is remembered."""
    vocabulary = next(name for name in _VOCABULARIES if name in folder.files)
    wanted = [vocabulary, *_SIDE_FILES, *(["merges.txt"] if vocabulary == "vocab.json" else [])]
    if remote:
        wanted += [*_VOCABULARIES, *sorted(name for name in folder.files if name.endswith(".py"))]
    digests = {name: file_digest(folder.fetch(name)) for name in wanted if name in folder.files}
    question = (digests, remote, version("transformers"))
    if known := memo.recall("tokenizers", question, tuple[str, dict[str, str]]):
        return known
    if vocabulary == "tokenizer.json":
        folder.json(vocabulary)  # names the fault in a damaged file better than transformers does

    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder.path, trust_remote_code=remote)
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
