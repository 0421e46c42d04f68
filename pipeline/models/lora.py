"""The arithmetic of a LoRA adapter, for one module of the base model."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.models.fields import Fields
from pipeline.models.tensors import Shape, StoredTensor
from pipeline.spec.base import Array

LORA_BIAS = "lora_B.bias"  # the tensor that PEFT's lora_bias option adds
TRAINED_ROWS = "trainable_tokens_delta"  # the tensor that PEFT's trainable_token_indices option adds
_DORA_MAGNITUDE = "lora_magnitude_vector"


@dataclass(frozen=True)
class LoraModule:
    """What an adapter holds for one module. Every matrix here is [out, in]."""

    name: str
    tensors: dict[str, StoredTensor]  # the module's tensors by role, such as lora_A.weight
    config: Fields
    parameter: str | None = None  # the parameter's full name, if PEFT adapted one through target_parameters
    tied_to: str = ""  # the embedding's name, if this is a head that shares the embedding's trained rows

    def saved_copy(self, kind: str, *, shared_only: bool = False) -> StoredTensor | None:
        """Returns the adapter's own copy of the base's "weight" or "bias", or None if it has no copy.

        With `shared_only`, only a base layer's copy counts, since no other is shared with a tied module.
        """
        if kind in self.tensors and not shared_only:
            return self.tensors[kind]
        return self.tensors.get(f"base_layer.{kind}")

    def merged_tensor(self, kind: str, tensor: StoredTensor) -> Array:
        """Returns the module's whole "weight" or "bias" with the adapter merged. Any other kind is unchanged."""
        array = (self.saved_copy(kind) or tensor).read()
        if kind == "weight":
            return self.merged_weight(array, slice(None))
        if kind == "bias":
            return self.merged_bias(array, slice(None))
        return array

    def merged_weight(
        self, weight: Array, rows: slice | Array, *, transposed: bool = False, expert: int = 0, num_experts: int = 1
    ) -> Array:
        """Returns `weight`, which is those `rows` of the module or of one of its experts, with the adapter merged.

        A changed weight is a float32 copy. `transposed` says that transformers holds the matrix as [in, out].
        """
        if TRAINED_ROWS in self.tensors:
            weight = weight.astype(np.float32)
            weight[self._trained_token_ids()] = _read_float32(self.tensors[TRAINED_ROWS])  # whole rows, not changes
        factors = self._stored_factors()
        if not factors:
            return weight

        down, up = self._read_scaled_factors(*factors, expert, num_experts)
        is_flipped = self._is_flipped(transposed, num_experts)
        if is_flipped:
            up, down = down.T, up.T
        merged: Array = up[rows] @ down
        merged += weight.astype(np.float32, copy=False)

        if _DORA_MAGNITUDE in self.tensors:
            magnitude = _read_float32(self.tensors[_DORA_MAGNITUDE])
            if is_flipped:
                merged *= magnitude / np.linalg.norm(merged, axis=0)
            else:
                merged *= (magnitude[rows] / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def merged_bias(self, bias: Array, rows: slice | Array) -> Array:
        """Returns `bias`, which is those `rows` of the module's bias, with the change added."""
        factors = self._stored_factors()
        if not factors or LORA_BIAS not in self.tensors:
            return bias
        rank = factors[0].shape[0]
        return bias.astype(np.float32) + _read_float32(self.tensors[LORA_BIAS])[rows] * self._scale(rank)

    def fits(self, shape: Shape, *, transposed: bool = False, num_experts: int = 1) -> bool:
        """Returns whether the module can be merged into a weight of this shape, or into a stack of such weights."""
        if TRAINED_ROWS in self.tensors and not self._trained_rows_fit(shape):
            return False
        factors = self._stored_factors()
        if not factors:
            return not any(role.startswith("lora_") for role in self.tensors)

        down, up = factors
        if len(shape) != 2 or len(down.shape) != 2 or down.shape[0] % num_experts:
            return False
        outputs, inputs = shape[::-1] if self._is_flipped(transposed, num_experts) else shape
        for role in (LORA_BIAS, _DORA_MAGNITUDE):
            if role in self.tensors and self.tensors[role].shape != (outputs,):
                return False

        down_blocks = self._num_blocks("target_modules_bd_a")
        up_blocks = self._num_blocks("target_modules_bd_b")
        return down.shape[1] * down_blocks == inputs and up.shape == (outputs, down.shape[0] / up_blocks)

    def _trained_rows_fit(self, shape: Shape) -> bool:
        """Returns whether each trained token has a saved row, and a row to replace in a weight of this shape."""
        token_ids = self._trained_token_ids()
        if self.tensors[TRAINED_ROWS].shape != (len(token_ids), *shape[1:]):
            return False
        return all(0 <= token_id < shape[0] for token_id in token_ids)

    def _is_flipped(self, transposed: bool, num_experts: int) -> bool:
        """Returns whether B @ A is [in, out]: for an embedding, or a transposed parameter that is no expert stack."""
        return "lora_embedding_A" in self.tensors or (transposed and self.parameter is not None and num_experts == 1)

    def _stored_factors(self) -> tuple[StoredTensor, StoredTensor] | None:
        """Returns A and B, or None if the adapter has no low-rank change for this module."""
        match self.tensors:
            case {"lora_A.weight": down, "lora_B.weight": up} | {"lora_embedding_A": down, "lora_embedding_B": up}:
                return down, up
        return None

    def _read_scaled_factors(
        self, stored_down: StoredTensor, stored_up: StoredTensor, expert: int, num_experts: int
    ) -> tuple[Array, Array]:
        """Returns one expert's A and B in float32, scaled so that B @ A is the change to its weight."""
        # A stack's A has one expert's rows after another's. In its B, the experts take turns column by column.
        rank = stored_down.shape[0] // num_experts
        down = stored_down.read()[expert * rank : (expert + 1) * rank].astype(np.float32)
        up = stored_up.read()[:, expert::num_experts].astype(np.float32)

        down = _block_diagonal(down, self._num_blocks("target_modules_bd_a"))
        up = _block_diagonal(up, self._num_blocks("target_modules_bd_b"))
        return down * self._scale(rank), up

    def _trained_token_ids(self) -> list[int]:
        """Returns the ids whose rows were trained in this module, or [] if the config lists only other modules'."""
        stated = self.config.get("trainable_token_indices", list[int] | dict[str, list[int]])
        if isinstance(stated, list):
            return stated
        ids_by_suffix: dict[str, list[int]] = stated
        for module_name in (self.name, self.tied_to):
            for suffix, token_ids in ids_by_suffix.items():
                if module_name.endswith(suffix):
                    return token_ids
        return []

    def _num_blocks(self, targets_field: str) -> int:
        """Returns BD-LoRA's number of blocks if this field of `use_bdlora` lists the module, or else 1.

        In BD-LoRA, A or B is block-diagonal, and only its blocks are saved.
        """
        bd_lora = Fields(self.config.get("use_bdlora", dict[str, Any], {}), self.config.where)
        if any(target in self.name for target in bd_lora.get(targets_field, list[str], [])):
            return bd_lora.size("nblocks")
        return 1

    def _scale(self, rank: int) -> float:
        """Returns what B @ A is multiplied by: alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        name = self.parameter or self.name
        patterns = self.config.get("alpha_pattern", dict[str, float], {})
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        alpha: float = next(matching, self.config.get("lora_alpha", float, 8.0))
        if self.config.flag("use_rslora", False):
            return alpha / math.sqrt(rank)
        return alpha / rank


def _block_diagonal(stacked: Array, num_blocks: int) -> Array:
    """Returns the block-diagonal matrix, from its blocks one above the other."""
    blocks = stacked.reshape(num_blocks, -1, stacked.shape[1])
    whole: Array = np.einsum("ab,aij->aibj", np.eye(num_blocks, dtype=np.float32), blocks)
    return whole.reshape(len(stacked), -1)


def _read_float32(tensor: StoredTensor) -> Array:
    return tensor.read().astype(np.float32)
