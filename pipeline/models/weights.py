"""Which files of a folder hold the weights, what is in them, and how they are quantized if they are."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from pipeline.errors import Problems, Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.pickles import read_pickled
from pipeline.models.tensors import StoredTensor, read_safetensors
from pipeline.store.digests import digest_of, file_digest
from pipeline.text import some

_IN_ORDER_OF_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")
MODELOPT_CONFIG = "hf_quant_config.json"


def weight_files(folder: Folder) -> list[str]:
    first = next((name for name in _IN_ORDER_OF_PREFERENCE if name in folder.files), None)
    if first is None:
        others = sorted(name for name in folder.files if name.endswith(_WEIGHT_SUFFIXES))
        found = f" It has only {some(others)}." if others else ""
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
        raise Refused(f"{folder.name} is missing {some(missing)}, which {first} lists. Download the rest.")
    return shards


def read_tensors(folder: Folder, files: Sequence[str]) -> dict[str, StoredTensor]:
    """Every tensor in the files. Only their headers are read."""
    tensors: dict[str, StoredTensor] = {}
    problems = Problems()
    for file in files:
        with problems.gather():
            read = read_safetensors if PurePath(file).suffix == ".safetensors" else read_pickled
            found = read(folder.fetch(file))
            if twice := sorted(found.keys() & tensors.keys()):
                problems.add(f"{file} repeats {some(twice)} from another shard. Download {folder.name} again.")
            tensors |= found
    problems.check()
    return tensors


def identity(folder: Folder, files: Sequence[str]) -> str:
    """Weights are known by their hub commit, or else by their content."""
    if folder.commit:
        return f"{folder.name}@{folder.commit}"
    return f"content:{digest_of([file_digest(folder.fetch(file)) for file in files])}"


def published_scheme(folder: Folder) -> str | None:
    """None for float weights. A scheme that TensorRT-LLM has no name for keeps its own, in lower case."""
    if MODELOPT_CONFIG in folder.files:
        whole = Fields(folder.json(MODELOPT_CONFIG), f"{MODELOPT_CONFIG} of {folder.name}")
        algo: str | None = Fields(whole.get("quantization", dict[str, Any]), whole.where).get("quant_algo", str, None)
        return "FP8_BLOCK_SCALES" if algo == "fp8_pb_wo" else algo
    where = f"config.json of {folder.name}"
    if not (raw := Fields(folder.json("config.json"), where).get("quantization_config", dict[str, Any], None)):
        return None
    config = Fields(raw, f"quantization_config in {where}")
    method = str(config.get("quant_method", str, "unnamed")).lower()
    if method == "fp8" and raw.get("weight_block_size") == [128, 128]:
        return "FP8_BLOCK_SCALES"
    if method == "compressed-tensors":
        group = config.get("config_groups", dict[str, dict[str, Any]], {}).get("group_0", {})
        weights, inputs = (
            Fields(group, config.where).get(name, dict[str, Any], {}) for name in ("weights", "input_activations")
        )
        described = (weights.get("type"), weights.get("num_bits"), weights.get("strategy"), inputs.get("strategy"))
        if described == ("float", 8, "channel", "token"):
            return "FP8_PER_CHANNEL_PER_TOKEN"
    return method
