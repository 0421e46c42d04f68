"""Opens the folders that `model.source` and `model.adapter` name, and refuses those that hold no published model."""

from pipeline.config.schema import ModelSettings
from pipeline.errors import Problem, Refused
from pipeline.models.adapter import ADAPTER_CONFIG, Adapter, open_adapter
from pipeline.models.folder import Folder, Unavailable
from pipeline.models.hub import open_folder
from pipeline.spec.plan import Findings
from pipeline.store.cache import MANIFEST
from pipeline.text import join_first


def checked_source(settings: ModelSettings, key: str) -> str:
    """Returns the model's hub id or path. Raises Refused if there is none, or if an adapter has nothing to adapt."""
    if settings.source is None:
        advice = "Pick a preset, or give a hub id or folder: model=org/name"
        raise Refused(Problem("is not set", advice=advice, key=key, subject=key))
    if settings.weights == "random" and settings.adapter:
        raise Refused(
            Problem(
                "has nothing to adapt with {}",
                advice="Drop one of them",
                key="model.adapter",
                value=settings.adapter,
                other=("model.weights", "random"),
            )
        )
    return settings.source


def open_model(
    settings: ModelSettings, name: str, findings: Findings, key: str
) -> tuple[Folder | None, Adapter | None]:
    """Returns the base model's folder, and the adapter or None. If `name` is an adapter, its base is opened.

    Returns (None, None) where the preset's shape stands in for config.json: with random weights, or if the hub cannot
    give the files, which goes to `findings`.
    """
    if settings.shape and settings.weights == "random":
        return None, None
    try:
        folder = open_folder(name, settings.revision, key)
        if "config.json" in folder.files:
            folder.fetch("config.json")  # a gated model lists its files, and refuses only when one is fetched
    except Unavailable as error:
        if not settings.shape:
            raise
        findings.add_obstacles("convert", *error.details)
        findings.notes.append("The model's files are out of reach, so this plan uses the shape in its preset.")
        return None, None
    if settings.revision and not folder.commit:
        findings.notes.append(f"model.revision={settings.revision} has no effect on a local folder.")

    adapter = None
    if settings.adapter:
        adapter = open_adapter(open_folder(settings.adapter, key="model.adapter"))
    elif ADAPTER_CONFIG in folder.files:
        if _has_weights(folder):
            cause = "holds both a whole model and an adapter, which may or may not be merged already"
            advice = "To merge the adapter, give the same folder as model.adapter; to leave it out, move it elsewhere"
            raise Refused(Problem(cause, advice=advice, key=key, value=name, subject=folder.name))
        adapter = open_adapter(folder)
        folder = _open_base_model(adapter, key)
        findings.notes.append(f"{adapter.folder.name} is a LoRA adapter; it is merged into {folder.name}.")

    _check_is_published_model(folder, key, name)
    return folder, adapter


def open_base_folder(settings: ModelSettings) -> Folder:
    """Returns the folder of the whole model: `model.source`, or its base if that is an adapter."""
    folder = open_folder(str(settings.source), settings.revision)
    if settings.adapter or ADAPTER_CONFIG not in folder.files:
        return folder
    return _open_base_model(open_adapter(folder), "model.source")


def _has_weights(folder: Folder) -> bool:
    """Returns whether the folder has a whole model's weights, or an index of their shards."""
    return any(name.startswith(("model.safetensors", "pytorch_model.bin")) for name in folder.files)


def _open_base_model(adapter: Adapter, key: str) -> Folder:
    """Returns the folder of the base model that an adapter's config names. Raises Refused if none can be opened."""
    adapter_name = adapter.folder.name
    base = adapter.config.get("base_model_name_or_path", str, "")
    advice = f"Give the base as model.source, with model.adapter={adapter_name}"
    unusable = Problem(
        "is a LoRA adapter that does not name its base model", advice=advice, key=key, value=adapter_name
    )
    if not base:
        raise Refused(unusable)
    try:
        return open_folder(base, adapter.config.get("revision", str, None), "base_model_name_or_path")
    except Refused as error:
        cause = f"is a LoRA adapter for {base}, which cannot be opened"
        raise Refused(unusable._replace(cause=cause), *error.details) from None


def _check_is_published_model(folder: Folder, key: str, name: str) -> None:
    """Raises Refused if the folder is one of our own artifacts, or has no config.json."""
    is_artifact = (folder.path / MANIFEST).is_file() and any(folder.path.glob("rank0*"))
    if is_artifact and not _has_weights(folder):
        cause = "is an engine or a checkpoint, not a published model"
        advice = "Give an engine as engine=DIR; a checkpoint is found in the cache from the model that it was made of"
        raise Refused(Problem(cause, advice=advice, key=key, value=name, subject=folder.name))

    if "config.json" not in folder.files:
        nested_configs = [*folder.path.glob("*/config.json"), *folder.path.glob("*/*/config.json")]
        advice = "Give a model in Hugging Face format"
        if nested_configs:
            subfolders = sorted(str(config.parent) for config in nested_configs)
            advice = f"Try one of the folders inside it: {join_first(subfolders)}"
        raise Refused(Problem("has no config.json", advice=advice, key=key, value=name, subject=folder.name))
