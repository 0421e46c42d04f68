"""Writes the Hugging Face folder that vLLM loads when the weights are quantized here, or have an adapter."""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace

from pipeline.backends.base import BuildContext, FolderBuilder
from pipeline.backends.published import preset_config, uses_preset_shape
from pipeline.backends.vllm import builder_rules, compressed_tensors
from pipeline.config import Config, settings_of
from pipeline.config.schema import Settings
from pipeline.errors import Failed, Refused
from pipeline.models.folder import Folder
from pipeline.models.folder_tensors import LazyTensor, family_tensors, named_tensors, write_shards
from pipeline.models.hub import open_folder
from pipeline.models.merged import copy_side_files, merged_config, side_files
from pipeline.models.published import open_source
from pipeline.models.resolve import Model
from pipeline.models.tensors import numpy_dtype
from pipeline.models.tokenizer.collect import has_tokenizer
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec, FolderSpec, Quantization, Source
from pipeline.spec.base import Array, Dtype
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings, Plan
from pipeline.store.digests import digest_of, file_digest
from pipeline.store.files import to_json
from pipeline.system.threads import ordered_map

_WORKING_BYTES_PER_WEIGHT = 8  # the mapped tensor, a merged copy in float32, and the result


class VllmFolderBuilder(FolderBuilder):
    """Merges the adapter and quantizes the weights into a compressed-tensors folder, a few tensors at a time."""

    versions = {"format": "1", "builder": "1"}  # noqa: RUF012

    def describe(self, engine: EngineSpec, model: Model, config: Config) -> EngineSpec:
        """Returns the spec with its `folder`, and a quantization that does not depend on the device."""
        if model.built_folder:
            return replace(engine, folder=model.built_folder)
        cache_key = (
            "side files",
            model.source,
            config.settings.model.tokenizer,
            digest_of(config.settings.model.shape),
        )
        folder = FolderSpec(
            side_files=config.cached(cache_key, partial(_side_files_digest, config.settings, model.source)),
            dtype=_folder_dtype(engine, model),
            versions=self.versions,
            outlined=model.outlined,
        )
        return replace(engine, folder=folder, quantization=_portable_quantization(engine, config.settings))

    def check(self, config: Config, model: Model, engine: EngineSpec, device: Device, findings: Findings) -> None:
        if not model.built_folder:
            builder_rules.check_build(config, model, engine, findings)
        if engine.quantization:
            findings.add_obstacles("run", *builder_rules.kernel_problems(config, engine, device))

    def build(self, plan: Plan, context: BuildContext) -> None:
        """Writes the weights, the configs and the tokenizer. Random weights get no file, since vLLM makes them up."""
        engine = plan.engine
        settings = settings_of(plan)
        if engine.checkpoint.weights != RANDOM_WEIGHTS:
            config = _write_weights(plan, context)
        elif uses_preset_shape(settings):
            config = preset_config(plan)
        else:
            config = open_folder(plan.source.name, plan.source.revision).json("config.json")

        copy_side_files(*_side_folders(settings, plan.source), context.folder)
        config.pop("quantization_config", None)  # that of a float model has only scales for activations
        if engine.quantization:
            config["quantization_config"] = compressed_tensors.quantization_config(engine)
        (context.folder / "config.json").write_bytes(to_json(config))

    def rounded(self, engine: EngineSpec, module: str, weight: Array) -> Array:
        assert engine.folder
        if not (engine.quantization and compressed_tensors.is_quantized(module)):
            return weight
        if engine.checkpoint.adapter:
            weight = weight.astype(numpy_dtype(engine.folder.dtype))
        return compressed_tensors.quantize_matrix(weight, engine).dequantized()


def _folder_dtype(engine: EngineSpec, model: Model) -> Dtype:
    """Returns the published dtype, or float32 if none is known or the merged weights are to run in float32."""
    if engine.precision == "float32":
        return "float32"
    dtypes: tuple[Dtype, ...] = get_args(Dtype)
    return next((dtype for dtype in dtypes if dtype == model.published_dtype), "float32")


def _portable_quantization(engine: EngineSpec, settings: Settings) -> Quantization | None:
    """Returns the quantization with the model's own default group size, and the defaults for what has no effect."""
    quantization = engine.quantization
    if not quantization:
        return None
    if quantization.weights != "int4":
        quantization = replace(quantization, method="search")
    if settings.dtype.group_size == "auto" or not compressed_tensors.uses_groups(engine):
        return replace(quantization, group_size=builder_rules.default_group_size(engine.model))
    return quantization


def _side_folders(settings: Settings, source: Source) -> tuple[Folder | None, Folder | None]:
    """Returns the folder of the model's configs and that of its tokenizer. A preset's shape has neither."""
    base = None if uses_preset_shape(settings) else open_folder(source.name, source.revision)
    if settings.model.tokenizer:
        return base, open_folder(settings.model.tokenizer)
    if source.adapter:
        adapter = open_folder(source.adapter, source.adapter_revision)
        if has_tokenizer(adapter):
            return base, adapter
    return base, base


def _side_files_digest(settings: Settings, source: Source) -> str:
    """Returns a digest of all that the folder copies, so that an edited config.json gives another folder."""
    contents: dict[str, Any] = {}
    if uses_preset_shape(settings):
        contents["config.json"] = settings.model.shape
    with suppress(Refused):  # the model step has reported files that are out of reach
        for name, folder in side_files(*_side_folders(settings, source)).items():
            contents[name] = folder.commit or file_digest(folder.fetch(name))
    return digest_of(contents)


def _write_weights(plan: Plan, context: BuildContext) -> dict[str, Any]:
    """Writes the shards of the weights, and returns the contents of the config.json that describes them unquantized."""
    engine = plan.engine
    assert engine.folder
    context.report_status("fetching the weights")
    base, adapter = open_source(plan.source, engine.checkpoint)
    config = base.json("config.json")
    if engine.folder.outlined:
        tensors = named_tensors(base, adapter)
        if engine.quantization:
            builder_rules.check_tensors({tensor.name: tensor.shape for tensor in tensors}, engine)
    else:
        tensors, is_tied = family_tensors(base, adapter, engine.model)
        config = merged_config(config, engine.model, is_tied=is_tied)
    if adapter:
        config |= {name: engine.folder.dtype for name in ("dtype", "torch_dtype") if name in config}

    context.report_status(f"writing the weights in {engine.artifact.precision}")
    with closing(_converted(tensors, engine, context)) as groups:
        write_shards(context.folder, groups, len(tensors))
    return config


def _converted(
    tensors: Sequence[LazyTensor], engine: EngineSpec, context: BuildContext
) -> Generator[dict[str, Array], None, None]:
    """Yields each tensor's arrays in order, while threads prepare the next few."""
    groups = ordered_map(partial(_arrays, engine), tensors, lambda tensor: tensor.size * _WORKING_BYTES_PER_WEIGHT)
    with closing(groups):
        for number, arrays in enumerate(groups, 1):
            context.report_progress(number, len(tensors))
            yield arrays


def _arrays(engine: EngineSpec, tensor: LazyTensor) -> dict[str, Array]:
    """Returns the arrays that store a tensor, by name. Raises Failed if merging has made a value overflow."""
    assert engine.folder
    array = tensor.read()
    if array.flags.writeable:  # only a merged tensor is a copy: the others are read-only maps of their files
        with np.errstate(over="ignore"):
            array = array.astype(numpy_dtype(engine.folder.dtype), copy=False)
        if engine.folder.dtype == "float16" and np.isinf(array).any():
            raise Failed(f"With the adapter merged, {tensor.name} is beyond float16's range. Try dtype=float32.")

    module, _, kind = tensor.name.rpartition(".")
    is_matrix = kind == "weight" and array.ndim == 2
    if engine.quantization and is_matrix and compressed_tensors.is_quantized(module):
        return compressed_tensors.module_arrays(module, array, engine)
    return {tensor.name: array}
