"""A list of a model's tensors by their published names. Every source of sizes gives one."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from pipeline.spec.base import Frozen
from pipeline.spec.sizes import Storage

_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
_LAYER = re.compile(r"(?P<stack>(?:.*?\.)?(?:layers|h|blocks))\.(?P<index>\d+)\.(?P<rest>.+)")


class ListedTensor(Frozen, frozen=True, array_like=True):
    """One tensor of a model. A layer's experts are one tensor, whose first axis is the expert."""

    name: str
    shape: tuple[int, ...]
    dtype: str = ""  # the type in a safetensors header, for a tensor that is still as the file stores it
    storage: Storage | None = None

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def leaf(self) -> str:
        """Returns the last part of the module's name, such as "q_proj"."""
        return self.module.rpartition(".")[2]

    @property
    def is_matrix(self) -> bool:
        """Returns whether a step multiplies by the tensor, which a norm, a bias or a convolution's kernel is not."""
        if self.name.endswith("bias") or "conv" in self.leaf:
            return False
        if self.name.endswith(".weight"):
            return len(self.shape) >= 2
        return len(self.shape) >= 2 and "experts." in self.name


def stack_experts(tensors: Iterable[ListedTensor]) -> list[ListedTensor]:
    """Returns the tensors, with those that are listed for each expert joined into one."""
    stacked = []
    expert_counts = Counter[ListedTensor]()
    for tensor in tensors:
        stack_name = _EXPERT_NUMBER.sub("", tensor.name)
        if stack_name == tensor.name:
            stacked.append(tensor)
        else:
            expert_counts[replace(tensor, name=stack_name)] += 1
    return stacked + [replace(tensor, shape=(count, *tensor.shape)) for tensor, count in expert_counts.items()]


def group_by_layer(
    tensors: Iterable[ListedTensor],
) -> tuple[dict[str, dict[int, list[ListedTensor]]], list[ListedTensor]]:
    """Returns the tensors of each layer, by the name of its stack and its index, and then all other tensors.

    A tensor in a layer is renamed without the layer's prefix. A vision tower is a stack of its own.
    """
    stacks: dict[str, dict[int, list[ListedTensor]]] = {}
    others = []
    for tensor in tensors:
        match = _LAYER.fullmatch(tensor.name)
        if match:
            layers = stacks.setdefault(match["stack"], {})
            layers.setdefault(int(match["index"]), []).append(replace(tensor, name=match["rest"]))
        else:
            others.append(tensor)
    return stacks, others
