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
MAX_EXPERTS = 2**17  # the most experts in all the layers together
RESTORE_ADVICE = "Restore the published file"

_REQUIRED: Any = object()
_POSITIVE_FLOAT = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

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
_HARMLESS_FIELD = re.compile(
    r"_.*|.*_token_id|.*dropout|.*_pdrop|.*_version|summary_.*|output_.*|transformers\.js_config|unsloth_.*"
    r"|architectures|auto_map|model_type|(torch_)?dtype|initializer_range|use_cache|return_dict|pretraining_tp"
    r"|tokenizer_class|task_specific_params|id2label|label2id|gradient_checkpointing|is_llama_config"
    r"|max_length|max_sequence_length|do_sample|temperature|top_[kp]|num_beams|repetition_penalty"
    r"|(attn|cache)_implementation|router_(aux_loss_coef|jitter_noise)"
)

# Other architectures' fields, with the value at which each does nothing.
_NEUTRAL_VALUES: dict[str, Any] = {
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
    """A sound model that the converter cannot take, though a backend that reads the folder itself might."""

    def __init__(self, *problems: Problem | str, field: str = "") -> None:
        super().__init__(*problems)
        self.field = field  # the field at fault as `Fields.cite` gives it, if there is one


class Fields:
    """A config's fields. It checks the type of each field that is read, and remembers which fields were never read.

    A getter returns its `default` for a field that is absent or null. It raises Refused for such a field if it has no
    default, and for a value of the wrong type or range.
    """

    def __init__(self, raw: Mapping[str, Any], where: str, folder: Folder | None = None) -> None:
        self.raw = raw
        self.where = where  # names the config in messages
        self.notes: list[str] = []
        self._folder = folder
        self._read: set[str] = set()

    def set_defaults(self, **defaults: Any) -> None:
        """Adds a family's defaults. As in transformers, they replace absent fields, but not null ones."""
        self.raw = defaults | dict(self.raw)

    def override(self, **values: Any) -> None:
        """Replaces fields, where a family's code takes a common field's value from somewhere else."""
        self.raw = dict(self.raw) | values

    def section(self, name: str) -> "Fields":
        """Returns the fields of a nested object, which add to the same notes. An absent object has no fields."""
        section = Fields(self.get(name, dict[str, Any], {}), f"{name} of {self.where}")
        section.notes = self.notes
        return section

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Returns a field, converted by msgspec to the type `kind`."""
        self._read.add(name)
        if self.raw.get(name) is None:
            if default is _REQUIRED:
                raise Refused(Problem(f"has no {name}", advice=RESTORE_ADVICE, subject=self.where))
            return default
        try:
            return msgspec.convert(self.raw[name], kind)
        except msgspec.ValidationError as error:
            raise Refused(Problem(f"is not valid: {error}", advice=RESTORE_ADVICE, subject=self.cite(name))) from None

    def size(self, name: str, default: Any = _REQUIRED) -> int:
        """Returns a field that is a positive integer."""
        return int(self.get(name, Positive, default))

    def layer_count(self, name: str) -> int:
        """Returns a field that is a number of layers. The number is bounded, since planning lists every tensor."""
        return int(self.get(name, Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]))

    def number(self, name: str, default: Any = _REQUIRED) -> float:
        """Returns a field that is a positive number."""
        return float(self.get(name, _POSITIVE_FLOAT, default))

    def optional_number(self, name: str) -> float | None:
        """Returns a field that is a positive number, or None if it is absent or null."""
        number: float | None = self.get(name, _POSITIVE_FLOAT, None)
        return number

    def numbers(self, name: str, length: int) -> tuple[float, ...]:
        """Returns a field that is a list of exactly `length` positive numbers."""
        exact_length = msgspec.Meta(min_length=length, max_length=length)
        return tuple(self.get(name, Annotated[list[_POSITIVE_FLOAT], exact_length]))

    def flag(self, name: str, default: bool) -> bool:
        """Returns a field that is a boolean, or an integer that stands for one."""
        return bool(self.get(name, bool | int, default))

    def activation(self, name: str, default: str) -> Activation:
        """Returns the activation function that a field names. Raises Unconvertible if the decoder lacks it."""
        activation = _ACTIVATIONS.get(self.get(name, str, default))
        if activation is None:
            raise self.unsupported(name, ", ".join(_ACTIVATIONS))
        return activation

    def require(self, **expected: Any) -> None:
        """Marks the fields as read. Raises Unconvertible unless each is absent, null, or has the value given here."""
        for name, value in expected.items():
            if self.get(name, Any, value) != value:
                raise self.unsupported(name, json.dumps(value))

    def ignore(self, *names: str) -> None:
        """Marks fields as read, because they do not change the arithmetic."""
        self._read.update(names)

    def unread_names(self) -> list[str]:
        """Returns the names of the fields that are not null and were never read."""
        return [name for name, value in self.raw.items() if name not in self._read and value is not None]

    def unknown_names(self) -> list[str]:
        """Returns the names of the unread fields that are not known to be harmless.

        Raises Unconvertible for an unread field that is known to change the arithmetic.
        """
        self.require(**{name: _NEUTRAL_VALUES[name] for name in self.unread_names() if name in _NEUTRAL_VALUES})
        return [name for name in self.unread_names() if not _HARMLESS_FIELD.fullmatch(name)]

    def sibling_text(self, file: str) -> str:
        """Returns the text of another file in the config's folder, or "" if there is no such file or no folder."""
        return self._folder.text(file) if self._folder else ""

    def cite(self, name: str) -> str:
        """Returns `name=value in config.json of ...`, for a message."""
        return f"{name}={json.dumps(self.raw.get(name))} in {self.where}"

    def unsupported(self, name: str, supported: str) -> Unconvertible:
        """Returns the error for a field whose value is sound, but is not among those that the decoder supports."""
        cited = self.cite(name)
        cause = f"changes the arithmetic and is not supported. Supported: {supported}."
        return Unconvertible(Problem(cause, subject=cited), field=cited)

    def invalid(self, name: str, expected: str) -> Refused:
        """Returns the error for a field whose value no backend could make sense of."""
        return Refused(Problem(f"is not valid: it must be {expected}", advice=RESTORE_ADVICE, subject=self.cite(name)))
