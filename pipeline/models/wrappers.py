"""The marks that PyTorch's wrappers leave in the names of a model's tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from pipeline.errors import Refused

T = TypeVar("T")
# Of DataParallel and DistributedDataParallel, torch.compile, activation checkpointing, and FSDP now and of old.
_MARK = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module)\.")


def wrapper_marks(names: Iterable[str]) -> list[str]:
    return sorted({mark for name in names for mark in _MARK.findall(name)})


def unwrapped(tensors: Mapping[str, T], where: str) -> dict[str, T]:
    names: dict[str, str] = {}
    for name in tensors:
        if (other := names.setdefault(_MARK.sub("", name), name)) != name:
            raise Refused(f"{where} has both {other} and {name}, which are one tensor. Save only one of the models.")
    return {plain: tensors[name] for plain, name in names.items()}
