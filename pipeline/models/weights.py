"""Which files of a folder hold the weights, and which tensors are in those files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from pipeline.errors import ProblemCollector, Refused
from pipeline.models.folder import Folder
from pipeline.models.pickles import read_pickled
from pipeline.models.tensors import StoredTensor, read_safetensors
from pipeline.store.digests import digest_of, file_digest
from pipeline.text import join_first

_PREFERRED_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_AUTOGPTQ_FILE = re.compile(r"gptq_model-\dbit-.*\.(safetensors|bin)")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+\.")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")
# What PyTorch's wrappers add to a tensor's name: DataParallel and DistributedDataParallel, torch.compile,
# activation checkpointing, FSDP, and older releases of FSDP.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module)\.")


def weight_files(folder: Folder) -> list[str]:
    """Returns the names of the files that hold the model's weights. Raises Refused if any is missing."""
    for name in _PREFERRED_FILES:
        if name in folder.files:
            return _shard_files(folder, name) if name.endswith(".json") else [name]

    autogptq_files = [name for name in folder.files if _AUTOGPTQ_FILE.fullmatch(name)]
    if len(autogptq_files) == 1:
        return autogptq_files
    raise _no_weights_error(folder)


def is_bare_config(folder: Folder) -> bool:
    """Returns whether the folder has no file of weights in any format, and no index of such files."""
    return not any(name.endswith((*_WEIGHT_SUFFIXES, ".index.json")) for name in folder.files)


def _shard_files(folder: Folder, index_file: str) -> list[str]:
    """Returns the files that an index of shards lists. Raises Refused if the index is empty or a file is missing."""
    weight_map = folder.json(index_file).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Refused(f"{folder.path / index_file} has no weight_map. Download it again.")
    files = sorted({str(file) for file in weight_map.values()})
    missing = [file for file in files if file not in folder.files]
    if missing:
        raise Refused(f"{folder.name} is missing {join_first(missing)}, which {index_file} lists. Download the rest.")
    return files


def indexed_bytes(folder: Folder) -> int | None:
    """Returns the bytes of all the tensors, as the index of their shards states them, or None if nothing does."""
    name = next((name for name in _PREFERRED_FILES if name in folder.files), "")
    metadata = folder.json(name).get("metadata") if name.endswith(".json") else None
    total_size = metadata.get("total_size") if isinstance(metadata, dict) else None
    return total_size if isinstance(total_size, int) else None


def _no_weights_error(folder: Folder) -> Refused:
    """Returns the error for a folder without weights, with advice that suits the files that it does have."""
    cause = f"{folder.name} has no model.safetensors or pytorch_model.bin, and no index of shards"
    others = sorted(name for name in folder.files if name.endswith(_WEIGHT_SUFFIXES))
    if others:
        cause += f". It has only {join_first(others)}"

    if any(_SHARD_NUMBER.search(name) for name in others):
        advice = "Download the .index.json file that goes with them"
    elif len(others) == 1 and others[0].endswith(".safetensors"):
        advice = "If that is the whole model, rename it to model.safetensors"
    else:
        advice = "Download the weights in Hugging Face format, or try model.weights=random"
    return Refused(f"{cause}. {advice}.")


def read_tensors(folder: Folder, files: Sequence[str]) -> dict[str, StoredTensor]:
    """Returns where each tensor in the files is, from their headers. Files on the hub are first downloaded whole.

    Raises one Refused that lists every damaged file, and every file that repeats another's tensors.
    """
    tensors: dict[str, StoredTensor] = {}
    problems = ProblemCollector()
    for file in files:
        with problems.gather():
            read_header = read_safetensors if PurePath(file).suffix == ".safetensors" else read_pickled
            in_file = read_header(folder.fetch(file))
            repeated = sorted(in_file.keys() & tensors.keys())
            if repeated:
                problems.add(f"{file} repeats {join_first(repeated)} from another shard. Download {folder.name} again.")
            tensors |= in_file
    problems.check()
    return tensors


def identity(folder: Folder, files: Sequence[str]) -> str:
    """Returns what stands for these files in a cache key: their hub commit, or else a digest of their content."""
    if folder.commit:
        return f"{folder.name}@{folder.commit}"
    return f"content:{digest_of([file_digest(folder.fetch(file)) for file in files])}"


def wrapper_prefixes(names: Iterable[str]) -> list[str]:
    """Returns what PyTorch's wrappers added to these tensor names, such as `module` or `_orig_mod`."""
    return sorted({prefix for name in names for prefix in _WRAPPER.findall(name)})


def strip_wrappers(tensors: Mapping[str, StoredTensor], where: str) -> dict[str, StoredTensor]:
    """Returns the tensors, renamed without the prefixes of PyTorch's wrappers. Raises Refused if two names clash."""
    saved_names: dict[str, str] = {}
    for name in tensors:
        bare_name = _WRAPPER.sub("", name)
        if bare_name in saved_names:
            cause = f"{where} has both {saved_names[bare_name]} and {name}, which are one tensor"
            raise Refused(f"{cause}. Save only one of the models.")
        saved_names[bare_name] = name
    return {bare_name: tensors[name] for bare_name, name in saved_names.items()}
