"""Everything that a Plan needs to know of a model, from the model's small files and the headers of its weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from pipeline.config.schema import ModelSettings
from pipeline.errors import Problem, Refused
from pipeline.models import families
from pipeline.models import tokenizer as tokenizers
from pipeline.models.adapter import Adapter, FittedAdapter
from pipeline.models.end_tokens import end_tokens
from pipeline.models.fields import Fields, Unconvertible
from pipeline.models.folder import Folder
from pipeline.models.generation_config import effective_fields
from pipeline.models.hub import open_folder
from pipeline.models.inventory import Inventory
from pipeline.models.inventory.decoder_config import text_section
from pipeline.models.opening import checked_source, open_model
from pipeline.models.packed.config import DeclaredQuantization, declared_quantization
from pipeline.models.packed.schemes import packing_of
from pipeline.models.published import PublishedWeights
from pipeline.models.sizes import model_sizes
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.collect import collect_tokenizer_files, has_tokenizer
from pipeline.models.weights import (
    identity,
    indexed_bytes,
    is_bare_config,
    read_tensors,
    weight_files,
    wrapper_prefixes,
)
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, FolderSpec, Packing, Source
from pipeline.spec.base import HALF_DTYPES, Dtype
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.text import first_line, join_first

_MAX_HALF_BYTES_PER_WEIGHT = 2.01  # norms and biases may be float32


class Unsizable(Refused):
    """No family describes the model, and its config lacks a field that any other backend needs, or has a bad one."""


@dataclass(frozen=True)
class Model:
    """A model as the planner knows it: its source, architecture, quantization and tokenizer."""

    source: Source
    spec: ModelSpec
    weights: str  # the weights' identity in a cache key, or RANDOM_WEIGHTS or UNAVAILABLE_WEIGHTS
    adapter: str | None = None  # the adapter's identity in a cache key
    adapts_parameters: bool = False  # the adapter has `target_parameters`
    published_dtype: str | None = None
    lossless_dtype: Dtype | None = None  # the narrowest type that holds the float matrices exactly; None if not known
    end_token_ids: tuple[int, ...] = ()
    tokenizer: Tokenizer | None = None
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    generation_config: dict[str, Any] = field(default_factory=dict)  # the fields of that file that change an answer
    scheme: DeclaredQuantization | None = None  # the quantization that the model's config declares
    packing: Packing | None = None  # that quantization, if the converter can read it
    fp8_kv_cache: bool = False  # the quantization config asks for an FP8 KV cache
    outlined: str | None = None  # the architecture's name, if no family describes it and `spec` holds only sizes
    built_folder: FolderSpec | None = None  # set if the model is known from a folder that the build stage wrote


def resolve_model(
    settings: ModelSettings, findings: Findings, *, converted: bool = True, source_key: str = "model.source"
) -> Model:
    """Returns the model that the settings name. Raises Refused if it cannot be found or described.

    Unless the model is to be `converted`, a backend reads its folder, and may know architectures and quantization that
    the converter does not. Problems with the weights or the tokenizer go to `findings`. `source_key` is the setting
    that named the model.
    """
    name = checked_source(settings, source_key)
    folder, adapter = open_model(settings, name, findings, source_key)
    where = f"config.json of {folder.name}" if folder else "model.shape"
    config = folder.json("config.json") if folder else dict(settings.shape or {})

    scheme = declared_quantization(Fields(config, where), folder)
    fp8_kv_cache = bool(scheme and scheme.fp8_kv_cache)
    # A backend that reads the folder itself must still be asked whether it knows compressed-tensors' config.
    if scheme and scheme.has_float_weights and (converted or scheme.method == "modelopt"):
        scheme = None
    config.pop("quantization_config", None)  # `scheme` stands for it

    fields = Fields(config, where, folder)
    is_random = settings.weights == "random"
    inventory = None
    if not converted:
        inventory = Inventory(Fields(config, where), folder, scheme, random_weights=is_random)
    spec, outlined = _describe(fields, settings.variant, inventory)
    packing = None if outlined else _packing(scheme, spec, adapter, converted=converted)
    findings.notes += fields.notes
    if adapter and not outlined:
        spec = structs.replace(spec, vocab_size=adapter.vocab_size(spec))
        FittedAdapter(adapter, spec, folder.name if folder else name)  # refuses a misfit before any download
    if inventory:
        if not outlined:
            spec = inventory.complete(spec, has_packing=packing is not None)
        findings.notes += inventory.notes

    published_dtype = _published_dtype(fields, scheme)
    weights = UNAVAILABLE_WEIGHTS
    lossless_dtype: Dtype | None = None
    if is_random:
        weights = RANDOM_WEIGHTS
        lossless_dtype = "float32"
        findings.notes.append("The weights are random: the text means nothing, and only speed and memory count.")
    elif folder and is_bare_config(folder):
        with findings.gather_obstacles("convert"):
            weight_files(folder)
        findings.notes.append("The model has no weights here, so this plan rests on its config.")
    elif folder:
        with findings.gather():
            knows_tensors = not outlined and (converted or not scheme)
            files = weight_files(folder)
            if knows_tensors and all(map(folder.is_local, files)):
                tensors = read_tensors(folder, files)
                lossless_dtype = PublishedWeights(spec, tensors, folder.name, adapter, packing).lossless_dtype
                findings.notes += _wrapper_notes(folder, tensors, converted=converted)
            elif knows_tensors and not (adapter or scheme):
                lossless_dtype = _lossless_dtype_before_download(folder, spec, published_dtype)
            weights = identity(folder, files)

    tokenizer, tokenizer_files = _load_tokenizer(settings, folder, adapter, spec, findings)
    generation_config = folder.json("generation_config.json") if folder else {}
    return Model(
        source=_source(settings, name, folder, adapter),
        spec=spec,
        weights=weights,
        adapter=adapter.identity if adapter else None,
        adapts_parameters=bool(adapter and adapter.config.get("target_parameters", list[str], [])),
        published_dtype=published_dtype,
        lossless_dtype=lossless_dtype,
        end_token_ids=() if is_random else end_tokens([fields.raw, generation_config], tokenizer),
        tokenizer=tokenizer,
        tokenizer_files=tokenizer_files,
        generation_config={} if is_random else effective_fields(generation_config),
        scheme=scheme,
        packing=packing,
        fp8_kv_cache=fp8_kv_cache,
        outlined=outlined,
    )


def with_stated_tokenizer(settings: ModelSettings, model: Model, findings: Findings) -> Model:
    """Returns the model with the tokenizer, end tokens and generation settings of the folder `model.tokenizer`.

    It is for a model that is known only by its shape. The model comes back unchanged if that setting is unset, or if
    the tokenizer cannot be loaded, which goes to `findings`.
    """
    tokenizer, tokenizer_files = _load_tokenizer(
        settings, folder=None, adapter=None, spec=model.spec, findings=findings
    )
    if tokenizer is None:
        return model
    folder = open_folder(str(settings.tokenizer))
    generation_config = folder.json("generation_config.json")
    return replace(
        model,
        end_token_ids=end_tokens([folder.json("config.json"), generation_config], tokenizer),
        generation_config=effective_fields(generation_config),
        tokenizer=tokenizer,
        tokenizer_files=tokenizer_files,
    )


def _describe(fields: Fields, variant: str, inventory: Inventory | None) -> tuple[ModelSpec, str | None]:
    """Returns the model's spec, and the architecture's name if that spec holds only sizes, or else None.

    A model that no family covers is sized by the `inventory`, and the notes in `fields` are replaced. A model that is
    to be converted has no inventory, and raises Unconvertible instead.
    """
    try:
        return families.describe(fields, variant), None
    except Unconvertible as error:
        if not inventory:
            raise
        unconvertible = error

    try:
        spec = inventory.describe()
    except Refused as error:
        advice = "A backend that reads the folder itself needs that field, to estimate the model's size"
        raise Unsizable(*unconvertible.details, error.details[0]._replace(advice=advice)) from None

    fields.notes.clear()
    if unconvertible.field:
        fields.notes.append(
            f"{unconvertible.field} is left to the backend, which reads the folder itself. "
            "Nothing here checks that the installed release applies it."
        )
    architectures = fields.get("architectures", list[str], [])
    return spec, architectures[0] if architectures else spec.family


def _packing(
    scheme: DeclaredQuantization | None, spec: ModelSpec, adapter: Adapter | None, *, converted: bool
) -> Packing | None:
    """Returns how the weights are packed, or None if they are floats or only the backend can read their scheme.

    Raises Refused for quantized weights with an adapter, and Unconvertible if they must be `converted` and cannot be.
    """
    if not scheme:
        return None
    if adapter:
        name = adapter.folder.name
        cause = "cannot be merged into weights that are already quantized, without rounding them twice"
        advice = "Give the unquantized model as model.source, and quantize the merged one with dtype=int4"
        raise Refused(Problem(cause, advice=advice, key="model.adapter", value=name, subject=name))
    try:
        return packing_of(scheme, spec)
    except Unconvertible:
        if converted:
            raise
        return None


def _lossless_dtype_before_download(folder: Folder, spec: ModelSpec, published_dtype: str | None) -> Dtype | None:
    """Returns the 16-bit type that config.json names, if the index of shards bears that out, or else None.

    config.json alone is not enough, since a model that was trained in float32 may keep the config of its base.
    """
    if published_dtype not in HALF_DTYPES or families.FAMILIES[spec.family].naming(spec).normalised_head:
        return None
    num_bytes = indexed_bytes(folder)
    if num_bytes and num_bytes <= _MAX_HALF_BYTES_PER_WEIGHT * model_sizes(spec).total_weights:
        return published_dtype
    return None


def _wrapper_notes(folder: Folder, tensor_names: Iterable[str], *, converted: bool) -> list[str]:
    """Returns a note if the names have a wrapper's prefixes. Raises Refused instead, unless they are `converted`."""
    prefixes = join_first(wrapper_prefixes(tensor_names))
    if not prefixes:
        return []
    cause = f"The tensors of {folder.name} were saved from inside a wrapper, and have {prefixes} in their names"
    if not converted:
        raise Refused(f"{cause}. This backend reads them itself: save the bare model, or pick a backend that converts.")
    return [f"{cause}. That is dropped."]


def _source(settings: ModelSettings, name: str, folder: Folder | None, adapter: Adapter | None) -> Source:
    """Returns where the model and its adapter were found."""
    source = Source(folder.name, folder.commit) if folder else Source(name, settings.revision)
    if adapter:
        return structs.replace(source, adapter=adapter.folder.name, adapter_revision=adapter.folder.commit)
    return source


def _published_dtype(fields: Fields, scheme: DeclaredQuantization | None) -> str | None:
    """Returns the float type that the model's config names. If it names none, returns bfloat16 for MXFP4, else None."""
    for config in (fields.raw, text_section(Fields(fields.raw, fields.where))):
        dtype: str | None = config.get("dtype") or config.get("torch_dtype")
        if dtype:
            return dtype
    if scheme and scheme.method == "mxfp4":  # gpt-oss, whose config names no dtype
        return "bfloat16"
    return None


def _load_tokenizer(
    settings: ModelSettings, folder: Folder | None, adapter: Adapter | None, spec: ModelSpec, findings: Findings
) -> tuple[Tokenizer | None, dict[str, bytes]]:
    """Returns the tokenizer and its files, or (None, {}) if there is none or it is unreadable.

    `findings` then gets the reason, unless there is no folder to look in, or random weights merely lack a tokenizer.
    """
    with findings.gather():
        folder = _tokenizer_folder(settings, folder, adapter)
        if folder and has_tokenizer(folder):
            files = collect_tokenizer_files(folder, spec, settings.trust_remote_code)
            try:
                return tokenizers.from_files(files), files
            except Exception as error:  # both tokenizer libraries raise a bare Exception or RuntimeError
                cause = f"The tokenizer of {folder.name} cannot be read: {first_line(error)}"
                raise Refused(f"{cause}. Download it again, or give another with model.tokenizer.") from None
        if folder and settings.weights != "random":
            findings.add_obstacles("run", f"{folder.name} has no tokenizer. Give one with model.tokenizer.")
    return None, {}


def _tokenizer_folder(settings: ModelSettings, model_folder: Folder | None, adapter: Adapter | None) -> Folder | None:
    """Returns the folder of `model.tokenizer`, or else the adapter's if it has a tokenizer, or else the model's.

    Raises Refused if `model.tokenizer` names a folder that has no tokenizer.
    """
    if settings.tokenizer:
        key = "model.tokenizer"
        folder = open_folder(settings.tokenizer, key=key)
        if not has_tokenizer(folder):
            raise Refused(Problem("has no tokenizer.json or tokenizer.model.", key=key, value=settings.tokenizer))
        return folder
    if adapter and has_tokenizer(adapter.folder):
        return adapter.folder
    return model_folder
