"""The arithmetic of a LoRA adapter, for one module of the base model."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.models.fields import Fields
from pipeline.models.tensors import Shape, StoredTensor
from pipeline.spec.base import Array

LORA_BIAS = "lora_B.bias"  # from lora_bias
TRAINED_ROWS = "trainable_tokens_delta"  # from trainable_token_indices


@dataclass(frozen=True)
class LoraModule:
    """What an adapter holds for one module. Every matrix here is [out, in]."""

    name: str
    tensors: dict[str, StoredTensor]  # by the rest of their names, such as lora_A.weight
    config: Fields
    parameter: str | None = None  # its full name, where PEFT adapted it through target_parameters
    tied_to: str = ""  # the embedding, where this is a head that shares its trained rows

    def saved(self, kind: str, *, shared_only: bool = False) -> StoredTensor | None:
        """Returns the adapter's own copy of a base tensor. Only a base layer's is shared with a tied module."""
        if kind in self.tensors and not shared_only:
            return self.tensors[kind]
        return self.tensors.get(f"base_layer.{kind}")

    def merged_weight(
        self, weight: Array, rows: slice | Array, *, transposed: bool = False, expert: int = 0, experts: int = 1
    ) -> Array:
        """Returns `weight`, which is those `rows` of the module or of one of its experts, with the change added.

        `transposed` says that transformers holds the matrix as [in, out].
        """
        if TRAINED_ROWS in self.tensors:
            weight = weight.astype(np.float32)
            weight[self._trained_tokens()] = _float(self.tensors[TRAINED_ROWS])  # the rows, not changes to them
        if not (stored := self._stored_factors()):
            return weight
        # A stack's A has one expert's rows after another's. In its B, the experts take turns column by column.
        rank = stored[0].shape[0] // experts
        down: Array = stored[0].read()[expert * rank : (expert + 1) * rank].astype(np.float32)
        up: Array = stored[1].read()[:, expert::experts].astype(np.float32)
        down_blocks, up_blocks = self._blocks()
        down = _block_diagonal(down, down_blocks) * self._scale(rank)
        up = _block_diagonal(up, up_blocks)
        is_flipped = self._is_flipped(transposed, experts)
        if is_flipped:
            up, down = down.T, up.T
        merged: Array = up[rows] @ down
        merged += weight.astype(np.float32, copy=False)
        if magnitude := self.tensors.get("lora_magnitude_vector"):  # DoRA
            if is_flipped:
                merged *= _float(magnitude) / np.linalg.norm(merged, axis=0)
            else:
                merged *= (_float(magnitude)[rows] / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def merged_bias(self, bias: Array, rows: slice | Array) -> Array:
        stored = self._stored_factors()
        if not stored or LORA_BIAS not in self.tensors:
            return bias
        return bias.astype(np.float32) + _float(self.tensors[LORA_BIAS])[rows] * self._scale(stored[0].shape[0])

    def fits(self, shape: Shape, *, transposed: bool = False, experts: int = 1) -> bool:
        """Whether it can be merged into a weight of this shape, or into a stack of `experts` of them."""
        if TRAINED_ROWS in self.tensors:
            tokens = self._trained_tokens()
            if self.tensors[TRAINED_ROWS].shape != (len(tokens), *shape[1:]):
                return False
            if not all(0 <= token < shape[0] for token in tokens):
                return False
        if not (stored := self._stored_factors()):
            return not any(role.startswith("lora_") for role in self.tensors)
        down, up = stored
        if len(shape) != 2 or len(down.shape) != 2 or down.shape[0] % experts:
            return False
        outputs, inputs = shape[::-1] if self._is_flipped(transposed, experts) else shape
        by_output = (self.tensors.get(role) for role in (LORA_BIAS, "lora_magnitude_vector"))
        if any(tensor and tensor.shape != (outputs,) for tensor in by_output):
            return False
        down_blocks, up_blocks = self._blocks()
        return down.shape[1] * down_blocks == inputs and up.shape == (outputs, down.shape[0] / up_blocks)

    def _is_flipped(self, transposed: bool, experts: int) -> bool:
        """Whether B @ A is [in, out]. So it is for an embedding, and for a lone parameter that is held that way."""
        return "lora_embedding_A" in self.tensors or (transposed and self.parameter is not None and experts == 1)

    def _stored_factors(self) -> tuple[StoredTensor, StoredTensor] | None:
        match self.tensors:
            case {"lora_A.weight": down, "lora_B.weight": up} | {"lora_embedding_A": down, "lora_embedding_B": up}:
                return down, up
        return None

    def _trained_tokens(self) -> list[int]:
        stated = self.config.get("trainable_token_indices", list[int] | dict[str, list[int]])
        if isinstance(stated, list):
            return stated
        modules = (self.name, self.tied_to)
        return next((ids for module in modules for name, ids in stated.items() if module.endswith(name)), [])

    def _blocks(self) -> tuple[int, int]:
        """Returns the numbers of blocks in A and B. In BD-LoRA one is block-diagonal, and only its blocks are saved."""
        stated = Fields(self.config.get("use_bdlora", dict[str, Any], {}), self.config.where)
        down, up = (
            stated.size("nblocks") if any(part in self.name for part in stated.get(name, list[str], [])) else 1
            for name in ("target_modules_bd_a", "target_modules_bd_b")
        )
        return down, up

    def _scale(self, rank: int) -> float:
        name = self.parameter or self.name
        patterns = self.config.get("alpha_pattern", dict[str, float], {})
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        alpha: float = next(matching, self.config.get("lora_alpha", float, 8.0))
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora", False) else rank)


def _block_diagonal(stacked: Array, blocks: int) -> Array:
    """Returns the block-diagonal matrix, from its blocks one above the other."""
    parts = stacked.reshape(blocks, -1, stacked.shape[1])
    whole: Array = np.einsum("ab,aij->aibj", np.eye(blocks, dtype=np.float32), parts)
    return whole.reshape(len(stacked), -1)


def _float(tensor: StoredTensor) -> Array:
    return tensor.read().astype(np.float32)
