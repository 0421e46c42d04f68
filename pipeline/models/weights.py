"""Which files of a folder hold the weights, and what is in them."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from pipeline.errors import ProblemCollector, Refused
from pipeline.models.folder import Folder
from pipeline.models.pickles import read_pickled
from pipeline.models.tensors import StoredTensor, read_safetensors
from pipeline.store.digests import digest_of, file_digest
from pipeline.text import join_first

_IN_ORDER_OF_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_AUTOGPTQ = re.compile(r"gptq_model-\dbit-.*\.(safetensors|bin)")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


def weight_files(folder: Folder) -> list[str]:
    first = next((name for name in _IN_ORDER_OF_PREFERENCE if name in folder.files), None)
    if first is None and len(named := sorted(filter(_AUTOGPTQ.fullmatch, folder.files))) == 1:
        return named
    if first is None:
        others = sorted(name for name in folder.files if name.endswith(_WEIGHT_SUFFIXES))
        found = f" It has only {join_first(others)}." if others else ""
        fix = "Download the weights in Hugging Face format, or try model.weights=random."
        if any(re.search(r"-\d+-of-\d+\.", name) for name in others):
            fix = "Download the .index.json file that goes with them."
        elif len(others) == 1 and others[0].endswith(".safetensors"):
            fix = "If that is the whole model, rename it to model.safetensors."
        raise Refused(
            f"{folder.name} has no model.safetensors or pytorch_model.bin, and no index of shards.{found} {fix}"
        )
    if not first.endswith(".json"):
        return [first]
    index = folder.json(first).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise Refused(f"{folder.path / first} has no weight_map. Download it again.")
    shards = sorted({str(shard) for shard in index.values()})
    if missing := [shard for shard in shards if shard not in folder.files]:
        raise Refused(f"{folder.name} is missing {join_first(missing)}, which {first} lists. Download the rest.")
    return shards


def read_tensors(folder: Folder, files: Sequence[str]) -> dict[str, StoredTensor]:
    """Every tensor in the files. Only their headers are read."""
    tensors: dict[str, StoredTensor] = {}
    problems = ProblemCollector()
    for file in files:
        with problems.gather():
            read = read_safetensors if PurePath(file).suffix == ".safetensors" else read_pickled
            found = read(folder.fetch(file))
            if twice := sorted(found.keys() & tensors.keys()):
                problems.add(f"{file} repeats {join_first(twice)} from another shard. Download {folder.name} again.")
            tensors |= found
    problems.check()
    return tensors


def identity(folder: Folder, files: Sequence[str]) -> str:
    """Weights are known by their hub commit, or else by their content."""
    if folder.commit:
        return f"{folder.name}@{folder.commit}"
    return f"content:{digest_of([file_digest(folder.fetch(file)) for file in files])}"
