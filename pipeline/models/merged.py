"""A model with its adapter merged, as a published folder, for a runtime that reads those and knows no adapters."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.models.adapter import ADAPTER_CONFIG, Adapter
from pipeline.models.folder import Folder
from pipeline.models.published import PublishedWeights, open_source
from pipeline.models.tensors import FLOAT_BYTES, StoredTensor, numpy_dtype, safetensors_writer
from pipeline.models.tokenizer.collect import TEMPLATES_FOLDER, has_tokenizer
from pipeline.models.weights import read_tensors, strip_wrappers, weight_files
from pipeline.spec.artifacts import CheckpointSpec, Source
from pipeline.spec.model import ModelSpec
from pipeline.store.files import to_json

_TOKENIZER_FILE = re.compile(
    r"tokeniz|special_tokens_map|added_tokens|(additional_)?chat_template|vocab|merges|tekken|.*tiktoken"
)
_SIDE_FILE = re.compile(r"(\w+_)?config\.json|[^.].*\.py|(LICENSE|NOTICE).*")
# With these, a runtime would apply the adapter a second time, or look for the publisher's scales.
_STALE_CONFIGS = (ADAPTER_CONFIG, "hf_quant_config.json")


def write_merged(source: Source, spec: CheckpointSpec, folder: Path) -> None:
    """Writes the merged model to a new folder in Hugging Face's format, with its tokenizer, configs and code.

    One tensor is in memory at a time.
    """
    base, adapter = open_source(source, spec)
    assert adapter, "there is nothing to merge"
    is_tied = _write_weights(base, adapter, spec, folder)
    copy_side_files(base, adapter.folder if has_tokenizer(adapter.folder) else base, folder)
    config = merged_config(base.json("config.json"), spec.model, is_tied=is_tied)
    (folder / "config.json").write_bytes(to_json(config))


def _write_weights(base: Folder, adapter: Adapter, spec: CheckpointSpec, folder: Path) -> bool:
    """Creates the folder and writes model.safetensors. Returns whether the head is still tied to the embedding."""
    stored = strip_wrappers(read_tensors(base, weight_files(base)), base.name)
    weights = PublishedWeights(spec.model, stored, base.name, adapter)
    assert weights.adapter, "it was given one"
    _, head = weights.embedding_and_head_names
    is_tied = head_stays_tied(weights, spec.model)
    others = tensors_outside_decoder(weights, stored)

    folder.mkdir(parents=True)
    with safetensors_writer(folder / "model.safetensors", len(weights.names) + len(others)) as write:
        for name in weights.names:
            if not (is_tied and name == head):
                write(name, weights.merged_tensor(name).astype(numpy_dtype(spec.dtype), copy=False))
        for name, tensor in others.items():
            merged = weights.adapter.merge_outside_decoder(name, tensor)
            write(name, merged.astype(numpy_dtype(tensor.dtype), copy=False))
    return is_tied


def head_stays_tied(weights: PublishedWeights, model: ModelSpec) -> bool:
    """Returns whether the head is tied to the embedding and still equals it. An adapter may have changed only one."""
    embedding, head = weights.embedding_and_head_names
    return model.tied_head and np.array_equal(weights.merged_tensor(embedding), weights.merged_tensor(head))


def tensors_outside_decoder(weights: PublishedWeights, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the float tensors that our decoder does not read but a runtime expects, such as a vision tower's.

    Raises Refused if the adapter's changes to them cannot be merged.
    """
    others = {name: tensor for name, tensor in stored.items() if weights.ignores(name) and tensor.dtype in FLOAT_BYTES}
    if weights.adapter:
        weights.adapter.check_outside_decoder(others)
    return others


def merged_config(config: dict[str, Any], model: ModelSpec, *, is_tied: bool) -> dict[str, Any]:
    """Returns the contents of config.json with what an adapter can change: the vocabulary's size and the tied head."""
    config = config | {"tie_word_embeddings": is_tied}
    text_config = config.get("text_config", config)
    text_config.update(vocab_size=model.vocab_size, tie_word_embeddings=is_tied)
    return config


def side_files(base: Folder | None, tokenizer_folder: Folder | None) -> dict[str, Folder]:
    """Returns the folder that each of a model's configs, code files, licences and tokenizer files is copied from."""
    origins = {}
    if base:
        for name in _file_names(base):
            if _SIDE_FILE.fullmatch(name) and not _TOKENIZER_FILE.match(name) and name not in _STALE_CONFIGS:
                origins[name] = base
    if tokenizer_folder:
        for name in _file_names(tokenizer_folder):
            if _TOKENIZER_FILE.match(name):
                origins[name] = tokenizer_folder
    return origins


def copy_side_files(base: Folder | None, tokenizer_folder: Folder | None, destination: Path) -> None:
    """Copies the `side_files` into a folder."""
    for name, origin in side_files(base, tokenizer_folder).items():
        (destination / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin.fetch(name), destination / name)


def _file_names(folder: Folder) -> list[str]:
    """Returns the names of the files at a folder's top level, and of its named chat templates."""
    names = {name for name in folder.files if "/" not in name or name.startswith(f"{TEMPLATES_FOLDER}/")}
    names |= {f"{TEMPLATES_FOLDER}/{path.name}" for path in (folder.path / TEMPLATES_FOLDER).glob("*.jinja")}
    return sorted(name for name in names if not (folder.path / name).is_dir())
