"""The true sizes of any architecture, for a backend that loads the published folder itself.

A model's tensors are listed from the headers of its weights, or else from transformers' own model on the meta device,
or else they are guessed from its config. The model's own code is never run.
"""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.errors import Failed, Refused
from pipeline.models import families
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.inventory import headers, meta_device
from pipeline.models.inventory.decoder_config import DecoderConfig, text_section
from pipeline.models.inventory.formats import DeclaredFormats
from pipeline.models.inventory.listing import ListedTensor
from pipeline.models.inventory.outline import guess_tensors
from pipeline.models.inventory.whole import encoder_sizes, whole_sizes, with_declared_storage
from pipeline.models.packed.config import DeclaredQuantization
from pipeline.models.parts import Part, tensor_sources
from pipeline.models.sizes import model_sizes
from pipeline.models.weights import is_bare_config
from pipeline.spec.model import Experts, ModelSpec
from pipeline.spec.sizes import ModelSizes, TensorSizes
from pipeline.text import first_line

_VLLM_DEFAULT_POSITIONS = 2048  # the context that vLLM gives a model whose config states none


class _Listing(NamedTuple):
    """A model's tensors, and the config to read them with."""

    tensors: list[ListedTensor]
    config: DecoderConfig
    note: str = ""


class Inventory:
    """Finds the sizes of one published model. What the user should know of them is added to `notes`."""

    def __init__(
        self, config: Fields, folder: Folder | None, scheme: DeclaredQuantization | None, *, random_weights: bool
    ) -> None:
        self.notes: list[str] = []
        self._config = config
        self._folder = folder
        self._scheme = scheme
        self._text = text_section(config)
        self._formats = DeclaredFormats(scheme, self._text.get("expert_dtype"))
        self._sources: list[Callable[[], _Listing]] = [self._list_from_headers, self._list_from_transformers]
        if random_weights:  # they follow the config, which may have been edited
            self._sources.reverse()

    def describe(self) -> ModelSpec:
        """Returns the spec of a model that no family describes. It holds only sizes, and nothing can compute it.

        Raises Refused if even a guess needs a field that the config lacks.
        """
        family = self._config.get("model_type", str)
        config = DecoderConfig(self._text, self._config.where)
        if "num_hidden_layers" in config.fields.raw:
            config.fields.layer_count("num_hidden_layers")  # refuses a count that would take hours to build

        reasons = []
        for source in self._sources:
            try:
                listing = source()
                sizes = whole_sizes(listing.config, listing.tensors, tied_head=self._is_tied())
            except Failed as failure:
                reasons.append(first_line(failure))
                continue
            except Refused as refusal:
                reasons.append(refusal.details[0].sentence().rstrip("."))
                continue
            if listing.note:
                self.notes.append(listing.note)
            return _spec(family, listing.config, self._guessed_if_scheme_is_unknown(sizes))

        tensors = with_declared_storage(guess_tensors(config, tied_head=self._is_tied()), self._formats)
        sizes = whole_sizes(config, tensors, tied_head=self._is_tied())
        return _spec(family, config, self._as_guess(sizes, "; ".join(reasons)))

    def complete(self, model: ModelSpec, *, has_packing: bool) -> ModelSpec:
        """Returns a family's model with what the converter does not see: a tower, and a quantization that it lacks."""
        known = model_sizes(model)
        sizes = known
        if self._scheme and not has_packing:
            sizes = self._guessed_if_scheme_is_unknown(_with_storage(model, self._formats))
        if self._config.raw.get("vision_config"):
            sizes = replace(sizes, first_stage=(*sizes.first_stage, *self._encoders()))
        return model if sizes == known else replace(model, sizes=sizes)

    def _encoders(self) -> list[TensorSizes]:
        """Returns the towers' weights, or [] with a note if the tensors cannot be listed."""
        for source in self._sources:
            try:
                return encoder_sizes(source().tensors)
            except (Failed, Refused):
                continue
        self.notes.append("The vision tower is not counted: neither the weights' headers nor transformers gave it.")
        return []

    def _list_from_headers(self) -> _Listing:
        """Returns the tensors in the weights' headers. Raises Failed or Refused if they cannot be read."""
        stored = []
        if self._folder and not is_bare_config(self._folder):
            stored = headers.list_stored_tensors(self._folder)
        if not stored:
            raise Failed("there are no safetensors files to read")
        return _Listing(headers.unpack(stored, self._formats), DecoderConfig(self._text, self._config.where))

    def _list_from_transformers(self) -> _Listing:
        """Returns the tensors of transformers' model. Raises Failed if that cannot be built."""
        model = meta_device.meta_model(self._config.raw)
        filled_in = {name: value for name, value in json.loads(model.text_config).items() if value is not None}
        config = DecoderConfig(self._text | filled_in, self._config.where)
        note = "Only the language model is counted: transformers lacks its towers." if model.is_text_only else ""
        return _Listing(with_declared_storage(model.tensors, self._formats), config, note)

    def _is_tied(self) -> bool:
        return self._config.flag("tie_word_embeddings", bool(self._text.get("tie_word_embeddings")))

    def _guessed_if_scheme_is_unknown(self, sizes: ModelSizes) -> ModelSizes:
        if self._scheme and not self._formats.is_known:
            return self._as_guess(sizes, f"the size of {self._scheme.algo} weights is not known here")
        return sizes

    def _as_guess(self, sizes: ModelSizes, reason: str) -> ModelSizes:
        """Returns the sizes marked as a guess, and adds the note that says why."""
        self.notes.append(f"The model's sizes are a guess from its config, so memory is not enforced: {reason}.")
        return replace(sizes, is_guess=True)


def _spec(family: str, config: DecoderConfig, sizes: ModelSizes) -> ModelSpec:
    """Returns the spec that has these sizes, and the dimensions that rules about layouts read."""
    if sizes.is_guess:  # a guessed width must rule out no tp that the heads allow
        sizes = replace(sizes, intermediate_size=math.lcm(sizes.intermediate_size, sizes.num_heads))

    experts = None
    mixture = sizes.largest_mixture
    if mixture:
        dense = {index: layer.mlp_width for index, layer in enumerate(sizes.layers) if not layer.num_experts}
        dense_size = max(dense.values(), default=0)
        experts = Experts(
            mixture.num_experts, mixture.experts_per_token, dense_layers=tuple(dense), dense_size=dense_size
        )

    windows = tuple(layer.window for layer in sizes.layers)
    return ModelSpec(
        family=family,
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.hidden_size,
        intermediate_size=sizes.intermediate_size,
        num_layers=sizes.num_layers,
        num_heads=sizes.num_heads,
        num_kv_heads=sizes.num_kv_heads,
        head_size=sizes.head_size,
        max_positions=config.fields.size("max_position_embeddings", _VLLM_DEFAULT_POSITIONS),
        norm_eps=0.0,
        tied_head=sizes.tied_head,
        windows=windows if any(windows) else (),
        experts=experts,
        sizes=sizes,
    )


def _with_storage(model: ModelSpec, formats: DeclaredFormats) -> ModelSizes:
    """Returns the sizes of a family's model, with each matrix in its declared format."""
    sources = tensor_sources(model, families.FAMILIES[model.family].naming(model))

    def stored(tensor: TensorSizes, layer: int | None) -> TensorSizes:
        part = Part(layer, tensor.rows[0].module)
        source = sources.get(part._replace(expert=0) if tensor.per_expert else part)
        if tensor.kind != "matrix" or not source:
            return tensor
        weight_format = formats.of(source.name.removesuffix(".weight"), only_if_named=layer is None)
        return replace(tensor, storage=weight_format.storage(tensor.columns)) if weight_format else tensor

    sizes = model_sizes(model)
    layers = [
        replace(layer, tensors=tuple(stored(tensor, index) for tensor in layer.tensors))
        for index, layer in enumerate(sizes.layers)
    ]
    last_stage = tuple(stored(tensor, None) for tensor in sizes.last_stage)
    return replace(sizes.with_layers(layers), last_stage=last_stage)
