"""Reading config.json so that no field that changes the arithmetic goes unnoticed."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from pipeline.errors import Problem, Refused
from pipeline.models.folder import Folder
from pipeline.spec.base import Positive
from pipeline.spec.model import Activation

MAX_LAYERS = 4096
MAX_EXPERTS = 2**17  # in all the layers together

_REQUIRED: Any = object()
_ABOVE_ZERO = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
}

# Bookkeeping, training settings and generation defaults: none reaches the forward pass.
_INERT = re.compile(
    r"_.*|.*_token_id|.*dropout|.*_pdrop|.*_version|summary_.*|output_.*|transformers\.js_config|unsloth_.*"
    r"|architectures|auto_map|model_type|(torch_)?dtype|initializer_range|use_cache|return_dict|pretraining_tp"
    r"|tokenizer_class|task_specific_params|id2label|label2id|gradient_checkpointing|is_llama_config"
    r"|max_length|max_sequence_length|do_sample|temperature|top_[kp]|num_beams|repetition_penalty"
    r"|(attn|cache)_implementation|router_(aux_loss_coef|jitter_noise)"
)

# Other architectures' fields, with the value at which each does nothing.
_FOREIGN: dict[str, Any] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "n_shared_experts": 0,
    "num_experts": None,
    "num_local_experts": None,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_parameters": None,
    "rope_scaling": None,
    "shared_expert_intermediate_size": 0,
    "sliding_window": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


class Unconvertible(Refused):
    """A sound model that the converter cannot take. A backend that reads the folder itself may."""

    def __init__(self, *problems: Problem | str, field: str = "") -> None:
        super().__init__(*problems)
        self.field = field  # cited, where one is at fault


class Fields:
    """A config's fields. It checks the type of each that is read, and knows which never were."""

    def __init__(self, raw: Mapping[str, Any], where: str, folder: Folder | None = None) -> None:
        self.raw = raw
        self.where = where
        self.notes: list[str] = []
        self._folder = folder
        self._read: set[str] = set()

    def assume(self, **defaults: Any) -> None:
        """A family's defaults. As in transformers, they stand for absent fields, not for null ones."""
        self.raw = defaults | dict(self.raw)

    def section(self, name: str) -> "Fields":
        section = Fields(self.get(name, dict[str, Any], {}), f"{name} of {self.where}")
        section.notes = self.notes
        return section

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._read.add(name)
        if self.raw.get(name) is None:
            if default is _REQUIRED:
                raise Refused(f"{self.where} has no {name}. Restore the published file.")
            return default
        try:
            return msgspec.convert(self.raw[name], kind)
        except msgspec.ValidationError as error:
            raise Refused(f"{self.cite(name)} is not valid: {error}. Restore the published file.") from None

    def size(self, name: str, default: Any = _REQUIRED) -> int:
        return int(self.get(name, Positive, default))

    def layers(self, name: str) -> int:
        """Bounded, since planning lists every tensor."""
        return int(self.get(name, Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]))

    def number(self, name: str, default: Any = _REQUIRED) -> float:
        return float(self.get(name, _ABOVE_ZERO, default))

    def cap(self, name: str) -> float | None:
        cap: float | None = self.get(name, _ABOVE_ZERO, None)
        return cap

    def numbers(self, name: str, length: int) -> tuple[float, ...]:
        return tuple(self.get(name, Annotated[list[_ABOVE_ZERO], msgspec.Meta(min_length=length, max_length=length)]))

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.get(name, bool | int, default))

    def activation(self, name: str, default: str) -> Activation:
        if (found := _ACTIVATIONS.get(self.get(name, str, default))) is None:
            raise self.unsupported(name, ", ".join(_ACTIVATIONS))
        return found

    def require(self, **expected: Any) -> None:
        """Refuse unless each field is absent or has the one value that is supported."""
        for name, value in expected.items():
            if self.get(name, Any, value) != value:
                raise self.unsupported(name, json.dumps(value))

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def unread(self) -> list[str]:
        return [name for name, value in self.raw.items() if name not in self._read and value is not None]

    def unknown(self) -> list[str]:
        """The fields that nobody has accounted for, after refusing those known to matter."""
        self.require(**{name: _FOREIGN[name] for name in self.unread() if name in _FOREIGN})
        return [name for name in self.unread() if not _INERT.fullmatch(name)]

    def beside(self, file: str) -> str:
        """The text of another file in the folder. Published code is read as evidence, never run."""
        return self._folder.text(file) if self._folder else ""

    def cite(self, name: str) -> str:
        return f"{name}={json.dumps(self.raw.get(name))} in {self.where}"

    def unsupported(self, name: str, supported: str) -> Unconvertible:
        cited = self.cite(name)
        return Unconvertible(
            f"{cited} changes the arithmetic and is not supported. Supported: {supported}.", field=cited
        )

    def invalid(self, name: str, due: str) -> Refused:
        """No backend could make sense of it."""
        return Refused(f"{self.cite(name)} is not valid: it must be {due}. Restore the published file.")
