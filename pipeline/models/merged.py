"""A model with its adapter merged, as a published folder, for a runtime that reads those and knows no adapters."""

import re
import shutil
from pathlib import Path

import numpy as np

from pipeline.models.adapter import ADAPTER_CONFIG, Adapter
from pipeline.models.folder import Folder
from pipeline.models.published import PublishedWeights, open_source
from pipeline.models.tensors import FLOAT_BYTES, numpy_dtype, safetensors_writer
from pipeline.models.tokenizer.collect import has_tokenizer
from pipeline.models.weights import read_tensors, strip_wrappers, weight_files
from pipeline.spec.artifacts import CheckpointSpec, Source
from pipeline.store.files import to_json

_TOKENIZER_FILE = re.compile(r"(tokeniz|special_tokens_map|added_tokens|chat_template|vocab|merges|tekken).*")
_SIDE_FILE = re.compile(r"\w+_config\.json|[^.].*\.py|(LICENSE|NOTICE).*")


def write_merged(source: Source, spec: CheckpointSpec, folder: Path) -> None:
    """Writes the merged model to a new folder in Hugging Face's format, with its tokenizer, configs and code.

    One tensor is in memory at a time.
    """
    base, adapter = open_source(source, spec)
    assert adapter, "there is nothing to merge"
    is_tied = _write_weights(base, adapter, spec, folder)

    side_files = [name for name in base.files if _SIDE_FILE.fullmatch(name) and not _TOKENIZER_FILE.match(name)]
    _copy_files(base, side_files, folder)
    tokenizer_folder = adapter.folder if has_tokenizer(adapter.folder) else base
    _copy_files(tokenizer_folder, [name for name in tokenizer_folder.files if _TOKENIZER_FILE.match(name)], folder)
    (folder / ADAPTER_CONFIG).unlink(missing_ok=True)  # or a runtime would apply the adapter a second time

    config = base.json("config.json") | {"tie_word_embeddings": is_tied}
    text_config = config.get("text_config", config)
    text_config.update(vocab_size=spec.model.vocab_size, tie_word_embeddings=is_tied)
    (folder / "config.json").write_bytes(to_json(config))


def _write_weights(base: Folder, adapter: Adapter, spec: CheckpointSpec, folder: Path) -> bool:
    """Creates the folder and writes model.safetensors. Returns whether the head is still tied to the embedding."""
    stored = strip_wrappers(read_tensors(base, weight_files(base)), base.name)
    weights = PublishedWeights(spec.model, stored, base.name, adapter)
    assert weights.adapter, "it was given one"

    # An adapter may have changed only one of a tied pair.
    embedding, head = weights.embedding_and_head_names
    is_tied = spec.model.tied_head and np.array_equal(weights.merged_tensor(embedding), weights.merged_tensor(head))

    # What the decoder does not read, such as a vision tower, is kept for the runtime that expects it.
    others = {name: tensor for name, tensor in stored.items() if weights.ignores(name) and tensor.dtype in FLOAT_BYTES}
    weights.adapter.check_outside_decoder(others)

    folder.mkdir(parents=True)
    with safetensors_writer(folder / "model.safetensors", len(weights.names) + len(others)) as write:
        for name in weights.names:
            if not (is_tied and name == head):
                write(name, weights.merged_tensor(name).astype(numpy_dtype(spec.dtype), copy=False))
        for name, tensor in others.items():
            merged = weights.adapter.merge_outside_decoder(name, tensor)
            write(name, merged.astype(numpy_dtype(tensor.dtype), copy=False))
    return is_tied


def _copy_files(origin: Folder, names: list[str], folder: Path) -> None:
    """Copies those of the named entries that are files at the top level of `origin`."""
    for name in names:
        if "/" not in name and not (origin.path / name).is_dir():
            shutil.copyfile(origin.fetch(name), folder / name)
