"""Everything that a Plan needs to know of a model, from its small files and its weights' headers."""

from dataclasses import dataclass, field
from dataclasses import replace as changed
from typing import Any

from msgspec.structs import replace

from pipeline.config.schema import ModelSettings
from pipeline.errors import Refused
from pipeline.models import families
from pipeline.models import tokenizer as tokenizers
from pipeline.models.adapter import ADAPTER_CONFIG, Adapter, FittedAdapter, open_adapter
from pipeline.models.end_tokens import end_tokens
from pipeline.models.fields import Fields, Unconvertible
from pipeline.models.folder import Folder, Unavailable
from pipeline.models.generation_config import effective_fields
from pipeline.models.hub import open_folder
from pipeline.models.outline import outline
from pipeline.models.packed.config import Declared, declared, packing_of
from pipeline.models.published import PublishedWeights
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.collect import collect, has_tokenizer
from pipeline.models.weights import identity, read_tensors, weight_files
from pipeline.models.wrappers import wrapper_marks
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, Packing, Source
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.store.cache import MANIFEST
from pipeline.text import first_line, join_first


@dataclass(frozen=True)
class Model:
    source: Source
    spec: ModelSpec
    weights: str
    adapter: str | None = None
    adapts_parameters: bool = False  # the adapter has `target_parameters`
    published_dtype: str | None = None
    end_token_ids: tuple[int, ...] = ()
    tokenizer: Tokenizer | None = None
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    generation_config: dict[str, Any] = field(default_factory=dict)  # the fields of that file that change an answer
    scheme: Declared | None = None  # where it was published already quantized,
    packing: Packing | None = None  # and in a way that the converter knows
    fp8_kv_cache: bool = False  # its quantization config asks for one
    outlined: str | None = (
        None  # its architecture, where the converter cannot describe it and `spec` is only an outline
    )


def resolve_model(settings: ModelSettings, findings: Findings, *, converted: bool = True) -> Model:
    """Unless it is to be `converted`, a backend reads the folder itself, and may know what the converter does not."""
    if settings.source is None:
        raise Refused("model.source is not set. Pick a preset, or give a hub id or folder: model=org/name.")
    random = settings.weights == "random"
    if random and settings.adapter:
        raise Refused("model.adapter has nothing to adapt with model.weights=random. Drop one of them.")
    folder, adapter = _open(settings, settings.source, findings)
    where = f"config.json of {folder.name}" if folder else "model.shape"
    raw = folder.json("config.json") if folder else dict(settings.shape or {})
    scheme = declared(Fields(raw, where), folder)
    fp8_kv_cache = bool(scheme and scheme.fp8_kv_cache)
    # A backend that reads the folder itself must still be asked whether it knows compressed-tensors' config.
    if scheme and scheme.has_float_weights and (converted or scheme.method == "modelopt"):
        scheme = None
    raw.pop("quantization_config", None)  # `scheme` stands for it
    fields = Fields(raw, where, folder)
    spec, unknown = _describe(fields, settings.variant, converted=converted)
    packing = None if unknown else _packing(scheme, spec, adapter, converted=converted)
    findings.notes += fields.notes
    if adapter and not unknown:
        spec = replace(spec, vocab_size=adapter.vocab_size(spec))
        FittedAdapter(adapter, spec, folder.name if folder else settings.source)  # refuses a misfit before any download

    weights = RANDOM_WEIGHTS if random else UNAVAILABLE_WEIGHTS
    if random:
        findings.notes.append("The weights are random: the text means nothing, and only speed and memory count.")
    elif folder:
        with findings.gather():
            if unknown or (scheme and not converted):
                weights = identity(folder, weight_files(folder))
            else:
                weights = _checked_weights(folder, spec, adapter, packing)
                findings.notes += _wrapper_notes(folder, converted=converted)
    tokenizer, files = _tokenizer(settings, folder, adapter, spec, findings)
    configs = [fields.raw, folder.json("generation_config.json") if folder else {}]
    source = Source(folder.name, folder.commit) if folder else Source(settings.source, settings.revision)
    if adapter:
        source = replace(source, adapter=adapter.folder.name, adapter_revision=adapter.folder.commit)
    implied = "bfloat16" if scheme and scheme.method == "mxfp4" else None  # gpt-oss, whose config names no dtype
    return Model(
        source=source,
        spec=spec,
        weights=weights,
        adapter=adapter.identity if adapter else None,
        adapts_parameters=bool(adapter and adapter.config.get("target_parameters", list[str], [])),
        published_dtype=fields.raw.get("dtype") or fields.raw.get("torch_dtype") or implied,
        end_token_ids=() if random else end_tokens(configs, tokenizer),
        tokenizer=tokenizer,
        tokenizer_files=files,
        generation_config={} if random else effective_fields(configs[1]),
        scheme=scheme,
        packing=packing,
        fp8_kv_cache=fp8_kv_cache,
        outlined=unknown,
    )


def tokenizer_alone(settings: ModelSettings, model: Model, findings: Findings) -> Model:
    """Adds `model.tokenizer`, and what its folder says of generation, to a model known only by its shape."""
    tokenizer, files = _tokenizer(settings, None, None, model.spec, findings)
    if tokenizer is None:
        return model
    folder = open_folder(str(settings.tokenizer))
    published = folder.json("generation_config.json")
    return changed(
        model,
        end_token_ids=end_tokens([folder.json("config.json"), published], tokenizer),
        generation_config=effective_fields(published),
        tokenizer=tokenizer,
        tokenizer_files=files,
    )


def _open(settings: ModelSettings, source: str, findings: Findings) -> tuple[Folder | None, Adapter | None]:
    """No folder means that the preset's shape stands in for config.json."""
    if settings.shape and settings.weights == "random":
        return None, None
    try:
        folder = open_folder(source, settings.revision)
        if "config.json" in folder.files:
            folder.fetch("config.json")  # a gated model lists its files, and refuses only here
    except Unavailable as error:
        if not settings.shape:
            raise
        findings.add_obstacles("convert", *error.problems)
        findings.notes.append("The model's files are out of reach, so this plan uses the shape in its preset.")
        return None, None
    if settings.revision and not folder.commit:
        findings.notes.append(f"model.revision={settings.revision} has no effect on a local folder.")

    adapter = open_adapter(open_folder(settings.adapter, key="model.adapter")) if settings.adapter else None
    if ADAPTER_CONFIG in folder.files and not adapter and not _has_weights(folder):
        adapter = open_adapter(folder)
        folder = _base_of(adapter)
        findings.notes.append(f"{adapter.folder.name} is a LoRA adapter; it is merged into {folder.name}.")
    elif ADAPTER_CONFIG in folder.files and not adapter:
        raise Refused(
            f"{folder.name} holds both a whole model and an adapter, which may or may not be merged already. "
            "To merge it, give the same folder as model.adapter; to leave it out, move it elsewhere."
        )
    if (folder.path / MANIFEST).is_file() and any(folder.path.glob("rank0*")) and not _has_weights(folder):
        raise Refused(
            f"{folder.name} is an engine or a checkpoint, not a published model. "
            "Give an engine as engine=DIR; a checkpoint is found in the cache from the model that it was made of."
        )
    if "config.json" not in folder.files:
        inner = sorted(str(path.parent) for depth in ("*", "*/*") for path in folder.path.glob(f"{depth}/config.json"))
        fix = (
            f"Try one of the folders inside it: {join_first(inner)}" if inner else "Give a model in Hugging Face format"
        )
        raise Refused(f"{folder.name} has no config.json. {fix}.")
    return folder, adapter


def _describe(fields: Fields, variant: str, *, converted: bool) -> tuple[ModelSpec, str | None]:
    """Also the architecture, where the description is only an outline."""
    try:
        return families.describe(fields, variant), None
    except Unconvertible as refusal:
        if converted:
            raise
        beyond = refusal
    try:
        spec = outline(fields)
    except Refused as error:
        lacking = error.problems[0].removesuffix(" Restore the published file.")
        raise Refused(*beyond.details, f"Nor can its size be told, for a backend that reads it: {lacking}") from None
    fields.notes.clear()
    if beyond.field:
        fields.notes.append(
            f"{beyond.field} is left to the backend, which reads the folder itself. "
            "Nothing here checks that its release applies that."
        )
    return spec, next(iter(fields.get("architectures", list[str], [])), spec.family)


def _packing(scheme: Declared | None, spec: ModelSpec, adapter: Adapter | None, *, converted: bool) -> Packing | None:
    if scheme and adapter:
        raise Refused(
            f"{adapter.folder.name} cannot be merged into weights that are already quantized, without rounding them "
            "twice. Give the unquantized model as model.source, and quantize the merged one with dtype=int4."
        )
    try:
        return packing_of(scheme, spec) if scheme else None
    except Unconvertible:
        if converted:
            raise
        return None


def _has_weights(folder: Folder) -> bool:
    return any(name.startswith(("model.safetensors", "pytorch_model.bin")) for name in folder.files)


def _base_of(adapter: Adapter) -> Folder:
    base = adapter.config.get("base_model_name_or_path", str, "")
    fix = f"Give the base as model.source, with model.adapter={adapter.folder.name}."
    if not base:
        raise Refused(f"{adapter.folder.name} is a LoRA adapter that does not name its base model. {fix}")
    try:
        return open_folder(base, adapter.config.get("revision", str, None), "base_model_name_or_path")
    except Refused as error:
        raise Refused(f"{adapter.folder.name} is a LoRA adapter for {base}. {error.problems[0]} {fix}") from None


def _checked_weights(folder: Folder, spec: ModelSpec, adapter: Adapter | None, packing: Packing | None) -> str:
    files = weight_files(folder)
    if all(map(folder.is_local, files)):
        PublishedWeights(spec, read_tensors(folder, files), folder.name, adapter, packing)
    return identity(folder, files)


def _wrapper_notes(folder: Folder, *, converted: bool) -> list[str]:
    files = weight_files(folder)
    if not (marks := all(map(folder.is_local, files)) and wrapper_marks(read_tensors(folder, files))):
        return []
    cause = (
        f"The tensors of {folder.name} were saved from inside a wrapper, and have {join_first(marks)} in their names"
    )
    if not converted:
        raise Refused(f"{cause}. This backend reads them itself: save the bare model, or pick a backend that converts.")
    return [f"{cause}. That is dropped."]


def _tokenizer(
    settings: ModelSettings, folder: Folder | None, adapter: Adapter | None, spec: ModelSpec, findings: Findings
) -> tuple[Tokenizer | None, dict[str, bytes]]:
    with findings.gather():
        if settings.tokenizer:
            folder = open_folder(settings.tokenizer, key="model.tokenizer")
            if not has_tokenizer(folder):
                raise Refused(f"model.tokenizer={settings.tokenizer} has no tokenizer.json or tokenizer.model.")
        elif adapter and has_tokenizer(adapter.folder):
            folder = adapter.folder
        if folder and has_tokenizer(folder):
            files = collect(folder, spec, settings.trust_remote_code)
            try:
                return tokenizers.from_files(files), files
            except Exception as error:  # both libraries raise a bare Exception or RuntimeError
                problem = f"The tokenizer of {folder.name} cannot be read: {first_line(error)}."
                raise Refused(f"{problem} Download it again, or give another with model.tokenizer.") from None
        if folder and settings.weights != "random":
            findings.add_obstacles("run", f"{folder.name} has no tokenizer. Give one with model.tokenizer.")
    return None, {}
