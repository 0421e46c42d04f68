"""A model with its adapter merged, as a published folder, for a runtime that reads those and knows no adapters."""

import re
import shutil
from pathlib import Path

import numpy as np

from pipeline.models.folder import Folder
from pipeline.models.published import PublishedWeights, open_source
from pipeline.models.tensors import FLOAT_BYTES, numpy_dtype, safetensors_writer
from pipeline.models.tokenizer.collect import has_tokenizer
from pipeline.models.weights import read_tensors, strip_wrappers, weight_files
from pipeline.spec.artifacts import CheckpointSpec, Source
from pipeline.store.files import to_json

_TOKENIZER = re.compile(r"(tokeniz|special_tokens_map|added_tokens|chat_template|vocab|merges|tekken).*")
_SETTINGS = re.compile(r"\w+_config\.json|[^.].*\.py|(LICENSE|NOTICE).*")


def write_merged(source: Source, spec: CheckpointSpec, folder: Path) -> None:
    """One tensor is in memory at a time."""
    base, adapter = open_source(source, spec)
    assert adapter, "there is nothing to merge"
    stored = strip_wrappers(read_tensors(base, weight_files(base)), base.name)
    weights, dtype = PublishedWeights(spec.model, stored, base.name, adapter), numpy_dtype(spec.dtype)
    embedding, head = weights.ends
    # An adapter may have changed only one of a tied pair.
    tied = spec.model.tied_head and np.array_equal(weights.merged(embedding), weights.merged(head))
    # What the decoder does not read, such as a vision tower, is kept for the runtime that expects it.
    rest = {name: each for name, each in stored.items() if weights.ignores(name) and each.dtype in FLOAT_BYTES}
    assert weights.adapter, "it was given one"
    weights.adapter.check_unread(rest)
    folder.mkdir(parents=True)
    with safetensors_writer(folder / "model.safetensors", len(weights.names) + len(rest)) as write:
        for name in weights.names:
            if not (tied and name == head):
                write(name, weights.merged(name).astype(dtype, copy=False))
        for name, tensor in rest.items():
            write(name, weights.adapter.merge_unread(name, tensor).astype(numpy_dtype(tensor.dtype), copy=False))

    words = adapter.folder if has_tokenizer(adapter.folder) else base
    _copy(base, [name for name in base.files if _SETTINGS.fullmatch(name) and not _TOKENIZER.match(name)], folder)
    _copy(words, [name for name in words.files if _TOKENIZER.match(name)], folder)
    (folder / "adapter_config.json").unlink(missing_ok=True)  # or a runtime would apply it a second time
    config = base.json("config.json") | {"tie_word_embeddings": tied}
    config.get("text_config", config).update(vocab_size=spec.model.vocab_size, tie_word_embeddings=tied)
    (folder / "config.json").write_bytes(to_json(config))


def _copy(origin: Folder, names: list[str], folder: Path) -> None:
    for name in names:
        if "/" not in name and not (origin.path / name).is_dir():
            shutil.copyfile(origin.fetch(name), folder / name)
