"""The published folder, for an engine that loads it with no conversion or build.

Given a hub id, such an engine downloads the whole repository, which often holds the weights in two or three formats.
So we fetch only the files that it reads, and give it their folder.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.backends.exporter import copy_files
from pipeline.config import settings_of
from pipeline.config.schema import Settings
from pipeline.errors import Failed, Refused
from pipeline.models import tokenizer
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Folder
from pipeline.models.hub import open_folder
from pipeline.models.tokenizer import Tokenizer
from pipeline.models.tokenizer.collect import collect_tokenizer_files, has_tokenizer
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.plan import Plan
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute, to_json

# The configs, the tokenizer and the model's own code.
_SMALL_FILE_SUFFIXES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")
_NOT_COPIED = (".*", "*.pt", "*.pth", "training_args.bin")  # an optimizer's state can be twice the weights


def uses_preset_shape(settings: Settings) -> bool:
    """Returns whether the model has no folder, only a preset's `model.shape` and random weights."""
    return bool(settings.model.shape) and settings.model.weights == "random"


def has_folder(engine: EngineSpec, settings: Settings) -> bool:
    """Returns whether the plan read the model's own config.json, rather than a preset's `model.shape`."""
    if uses_preset_shape(settings):
        return False
    if engine.checkpoint.weights != UNAVAILABLE_WEIGHTS or not settings.model.shape:
        return True
    return absolute(str(settings.model.source)).exists()  # a bare config, rather than a hub that is out of reach


def needed_files(plan: Plan, folder: Folder) -> list[str]:
    """Returns the names of the published files that the engine reads, with the weights last."""
    small_files = sorted(name for name in folder.files if "/" not in name and name.endswith(_SMALL_FILE_SUFFIXES))
    if plan.engine.checkpoint.weights == RANDOM_WEIGHTS:
        return small_files
    return small_files + weight_files(folder)


def fetch_model(plan: Plan, report_status: Callable[[str], None] = lambda _: None) -> Path:
    """Downloads the needed files that this machine lacks, and returns the model's local folder."""
    folder = open_folder(plan.source.name, plan.source.revision)
    missing = [name for name in needed_files(plan, folder) if not folder.is_local(name)]
    for number, name in enumerate(missing, 1):
        report_status(f"downloading {name} ({number} of {len(missing)})")
        folder.fetch(name)
    return folder.path


def local_model_folder(plan: Plan, scratch: Path) -> Path:
    """Returns the folder for the engine to load, downloading any file that is missing.

    For a preset's shape, writes a config.json into `scratch` and returns that folder.
    """
    settings = settings_of(plan)
    if not uses_preset_shape(settings):
        return fetch_model(plan)  # the driver has already downloaded it

    (scratch / "config.json").write_bytes(to_json(preset_config(plan)))
    return scratch


def preset_config(plan: Plan) -> dict[str, Any]:
    """Returns the contents of a config.json for a model that is only a preset's `model.shape`."""
    shape = settings_of(plan).model.shape or {}
    model_type = plan.engine.model.family
    if model_type not in FAMILIES:
        return dict(shape)

    # One family may cover several types, as Qwen2's does Qwen3, and an engine picks its code by the class's name.
    names = FAMILIES[model_type].ARCHITECTURES
    stem = model_type.removesuffix("_text").replace("_", "")
    suffix = "forconditionalgeneration" if "text_config" in shape else "forcausallm"
    name = next((name for name in names if name.lower() == stem + suffix), names[0])
    return {"architectures": [name]} | shape


def copy_local_model(source: Path, folder: Path) -> None:
    """Copies a model's or an adapter's files into a new folder, without what training left beside them."""
    copy_files([file for file in source.iterdir() if not any(map(file.match, _NOT_COPIED))], folder)


def load_published_tokenizer(plan: Plan) -> Tokenizer | None:
    """Returns the planned tokenizer from where it was published, or None if the plan has no tokenizer.

    This is for an engine that has no copy of it.
    """
    if plan.engine.tokenizer is None:
        return None
    return tokenizer.from_files(published_tokenizer_files(plan))


def published_tokenizer_files(plan: Plan) -> dict[str, bytes]:
    """Returns the files of the planned tokenizer. Raises Failed if they are no longer where they were published."""
    settings = settings_of(plan).model
    locations = [
        (settings.tokenizer, None),
        (plan.source.adapter, plan.source.adapter_revision),
        (plan.source.name, plan.source.revision),
    ]
    for name, revision in locations:
        if not name:
            continue
        with suppress(Refused):
            folder = open_folder(name, revision)
            if not has_tokenizer(folder):
                continue
            files = collect_tokenizer_files(folder, plan.engine.model, settings.trust_remote_code)
            if digest_of(files) == plan.engine.tokenizer:
                return files
    raise Failed("The tokenizer is no longer the one that was planned. Run again.")
