"""Runs TensorRT-LLM's own Python, from a source checkout, with no GPU and none of its binaries.

upstream.py CHECKOUT build FLAGS...                 its trtllm-build, up to where it would define a TensorRT network
upstream.py CHECKOUT convert MODEL OUT DTYPE TP PP  its converter
upstream.py CHECKOUT arguments JSON                 binds each ["module:callable", keywords] to that signature
"""

import inspect
import json
import sys
from copy import deepcopy
from enum import Enum
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from unittest.mock import MagicMock, patch

import tensorrt_rtx
import torch
import transformers.modeling_utils  # noqa: F401 (it looks for some of the packages that are mocked below)

MOCKED = [
    *(f"tensorrt_llm.{name}" for name in ("bindings", "profiler", "python_plugin", "tools", "_ipc_utils")),
    *(f"tensorrt_llm.models.gemma.{name}" for name in ("convert", "smoothquant")),
    *("datasets", "modelopt", "onnx_graphsurgeon", "polygraphy", "pulp", "h5py", "mpi4py", "cuda", "PIL"),
]


class KVCacheType(Enum):
    """A C++ type that reaches config.json."""

    CONTINUOUS, PAGED, DISABLED = "continuous", "paged", "disabled"


class Mocks:
    """An importer of MOCKED and all below them."""

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{root}.") for root in MOCKED):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(KVCacheType=KVCacheType, __path__=[])

    def exec_module(self, module):
        pass


def install(source):
    sys.meta_path.insert(0, Mocks())
    sys.modules["tensorrt"] = tensorrt_rtx
    # Without their __init__, which loads the binaries.
    for name, folder in (("", source), (".llmapi", source / "llmapi")):
        package = sys.modules[f"tensorrt_llm{name}"] = ModuleType(f"tensorrt_llm{name}")
        package.__path__ = [str(folder)]
    import_module("tensorrt_llm.models")  # its imports are circular, and work only in this order


def build(*flags):
    command, builder = import_module("tensorrt_llm.commands.build"), import_module("tensorrt_llm.builder")

    def without_tensorrt(model, config):
        """The weights are loaded by now. The limits are rewritten, and the layers fused, as in a real build."""
        config = deepcopy(config)
        config.plugin_config.dtype = model.config.dtype
        config.update_kv_cache_type(model.config.architecture)
        builder._init_max_seq_len(model.config, config)
        builder.optimize_model_with_config(model, config)
        return builder.Engine(builder.EngineConfig(model.config, config, builder.__version__), b"no network")

    gpu = {
        "build": without_tensorrt,
        "infer_cluster_config": lambda: {"cluster_key": "L4"},
        "mpi_world_size": lambda: 1,
    }
    sys.argv[1:] = flags
    with patch.multiple(command, **gpu), patch.multiple(torch.cuda, device_count=lambda: 1, set_device=MagicMock()):
        command.main()


def convert(model, folder, dtype, tp, pp):
    architecture = json.loads(Path(model, "config.json").read_text())["architectures"][0]
    family, tp, pp = import_module("tensorrt_llm.models").MODEL_MAP[architecture], int(tp), int(pp)
    for rank in range(tp * pp):
        mapping = import_module("tensorrt_llm.mapping").Mapping(tp * pp, rank, tp_size=tp, pp_size=pp)
        family.from_hugging_face(model, dtype, mapping=mapping, load_model_on_cpu=True).save_checkpoint(
            folder, not rank
        )


def arguments(calls):
    for name, keywords in json.loads(calls):
        inspect.signature(resolve_name(name)).bind_partial(**keywords)


if __name__ == "__main__":
    checkout, job, *words = sys.argv[1:]
    install(Path(checkout, "tensorrt_llm"))
    {"build": build, "convert": convert, "arguments": arguments}[job](*words)
