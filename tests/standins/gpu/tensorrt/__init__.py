"""Standard TensorRT for a machine without a GPU.

TensorRT-RTX's real parser reads the graph and its real config takes the profiles. An engine is that
graph with those profiles, and the runtime holds its caller to TensorRT's documented rules.
"""

import ctypes
import math
import os
import pickle
import sys
import time
import zlib
from importlib.metadata import version
from types import SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx as real
from tensorrt_rtx import (  # noqa: F401
    ExecutionContextAllocationStrategy,
    IAttentionInputLayer,
    ILogger,
    IProgressMonitor,
    LayerType,
    NetworkDefinitionCreationFlag,
)

from . import device, rules
from .graph import Graph

_RTX = device.quirk("like_rtx")
_SCRATCH = 4096
_parsed = {}


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._real = network, real.OnnxParser(network, logger)

    def parse_from_file(self, path):
        onnx.checker.check_model(path)
        _parsed[self._network] = onnx.load(path)
        return self._real.parse_from_file(path)

    @property
    def num_errors(self):
        return self._real.num_errors

    def get_error(self, index):
        return self._real.get_error(index)


class ITimingCache:
    def __init__(self, data):
        self._data = data

    def serialize(self):
        return b"timings"


class IBuilderConfig:
    def __init__(self, builder):
        self._real, self._profiles, self.progress_monitor = builder.create_builder_config(), [], None

    def clear_flag(self, flag):
        self._real.clear_flag(flag)

    def set_flag(self, flag):
        self._real.set_flag(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return self._real.add_optimization_profile(profile)

    def create_timing_cache(self, data):
        return ITimingCache(data) if data in (b"", b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        device.trace("timings", reused=bool(cache._data))
        return True


class Builder:
    def __init__(self, logger):
        self._gpu, self._logger, self._real = device.current(), logger, real.Builder(logger)

    def create_network(self, flags):
        return self._real.create_network(flags)

    def create_builder_config(self):
        return IBuilderConfig(self._real)

    def create_optimization_profile(self):
        return self._real.create_optimization_profile()

    def build_serialized_network(self, network, config):
        device.trace("build")
        match os.environ.get("STANDIN_BUILD", "").split(":", 1):
            case ["die"]:
                os.kill(os.getpid(), 9)
            case ["hang"]:
                time.sleep(600)
            case ["WARNING" | "ERROR" as severity, message]:
                self._logger.log(getattr(ILogger.Severity, severity), message)
                self._logger.log(ILogger.Severity.ERROR, "CUDA driver version is insufficient")
                if severity == "ERROR":
                    return None
        model = _parsed[network]
        profiles = [
            {value.name: [tuple(dims) for dims in profile.get_shape(value.name)] for value in model.graph.input}
            for profile in config._profiles
        ]
        problems = list(rules.broken(model, profiles, self._gpu["sm"]))
        # TensorRT-RTX 1.2's release notes. Every engine of ours may be captured.
        if _RTX and not config._real.get_flag(BuilderFlag.REQUIRE_USER_ALLOCATION):
            problems.append("stream capture requires REQUIRE_USER_ALLOCATION")
        if problems:
            self._logger.log(ILogger.Severity.ERROR, problems[0])
            return None
        # In the words of TensorRT-RTX 1.7.1.116. The quirk is a builder that takes more than was forecast.
        totals = [("Activation", _SCRATCH + device.quirk("more_scratch", 0))] * len(profiles)
        for kind, nbytes in [*totals, ("Weights", model.ByteSize())] * (not device.quirk("silent_builder")):
            self._logger.log(ILogger.Severity.INFO, f"Total {kind} Memory: {nbytes} bytes")
        return pickle.dumps((model.SerializeToString(), profiles, self._gpu["sm"], version("tensorrt")))


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, data):
        model, profiles, *built_by = pickle.loads(data)
        if built_by != [device.current()["sm"], version("tensorrt")]:
            self._logger.log(ILogger.Severity.ERROR, "The engine plan file is not compatible with this machine")
            return None
        device.allocate(len(model))
        return ICudaEngine(onnx.load_from_string(model), profiles, self._logger)


class ICudaEngine:
    device_memory_size_v2 = _SCRATCH

    def __init__(self, model, profiles, logger):
        self._graph, self._profiles, self._logger = Graph(model), profiles, logger
        self._inputs = {value.name: value.type.tensor_type for value in model.graph.input}
        self._outputs = {value.name: value.type.tensor_type for value in model.graph.output}
        self._aliases = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "TensorScatter"}
        self.num_io_tensors = len(self._inputs) + len(self._outputs)

    def get_tensor_name(self, index):
        return [*self._inputs, *self._outputs][index]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config):
        device.trace("context", own_graphs=config.cuda_graph_strategy == real.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE)
        scratch = config._strategy != ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self, scratch, config._kernels)


class IRuntimeConfig:
    def __init__(self):
        self._strategy, self.cuda_graph_strategy = ExecutionContextAllocationStrategy.STATIC, None
        self._kernels = set()

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._kernels = cache._kernels
        return True


class IRuntimeCache:
    """RTX compiles whatever kernels this lacks ("Working with Runtime Cache", in its guide).

    It rejects a corrupt blob and one of another GPU (`deserialize`'s docstring, 1.7.1.116).
    """

    def __init__(self):
        self._kernels = set()

    def serialize(self):
        return memoryview(zlib.compress(pickle.dumps((device.current()["name"], sorted(self._kernels)))))

    def deserialize(self, blob):
        try:
            gpu, kernels = pickle.loads(zlib.decompress(blob))
        except zlib.error:
            return False
        self._kernels.update(kernels * (gpu == device.current()["name"]))
        return gpu == device.current()["name"]


BuilderFlag = SimpleNamespace(**real.BuilderFlag.__members__)
if _RTX:
    CudaGraphStrategy = real.CudaGraphStrategy
else:  # not in the bindings of TensorRT 11.4.0.106
    del BuilderFlag.REQUIRE_USER_ALLOCATION, IRuntimeCache
    del IRuntimeConfig.create_runtime_cache, IRuntimeConfig.set_runtime_cache


def _reports(method):
    """As TensorRT does: the cause goes to the logger, and the caller gets False."""

    def call(self, *arguments):
        try:
            method(self, *arguments)
        except device.Invalid as error:
            self._engine._logger.log(ILogger.Severity.ERROR, f"{method.__name__}: {error}")
            return False
        return True

    return call


def _require(condition, problem):
    if not condition:
        raise device.Invalid(problem)


class IExecutionContext:
    def __init__(self, engine, scratch, kernels):
        self._engine, self._scratch, self._kernels = engine, scratch, kernels
        self._profile, self._shapes, self._addresses, self._communicator = 0, {}, {}, None
        self._state, self._ran_in = 0, None  # every change of the context counts the state up

    @_reports
    def set_optimization_profile_async(self, index, stream):
        _require(index < len(self._engine._profiles), "no such profile")
        self._profile, self._shapes, self._state = index, {}, self._state + 1

    def set_device_memory(self, address, nbytes):
        assert address % 256 == 0
        assert device.view(address, nbytes).nbytes >= _SCRATCH
        self._scratch = True

    @_reports
    def set_communicator(self, capsule):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        self._communicator = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"ncclComm_t")
        self._group().barrier()

    def _group(self):
        return self._communicator and sys.modules["nccl.core"]._by_pointer[self._communicator]

    @_reports
    def set_input_shape(self, name, dims):
        _require(name in self._engine._inputs, f"{name} is not an input")
        low, _, high = self._engine._profiles[self._profile][name]
        within = len(dims) == len(low) and all(a <= b <= c for a, b, c in zip(low, dims, high, strict=True))
        _require(within, f"{name} {list(dims)} does not satisfy the profile's range {list(low)}..{list(high)}")
        self._shapes[name], self._state = tuple(dims), self._state + 1

    @_reports
    def set_tensor_address(self, name, address):
        _require(name in self._engine._inputs | self._engine._outputs, f"there is no tensor {name}")
        _require(address and address % 256 == 0, f"{name} is not aligned to 256 bytes")
        self._addresses[name], self._state = address, self._state + 1

    def infer_shapes(self):
        return [name for name in self._engine._inputs if name not in self._shapes]

    def _tensors(self):
        engine, sizes, tensors = self._engine, {}, {}
        for name, shape in self._shapes.items():
            for dim, size in zip(engine._inputs[name].shape.dim, shape, strict=True):
                _require(not dim.dim_param or sizes.setdefault(dim.dim_param, size) == size, f"{name} disagrees")
        for name, kind in (engine._inputs | engine._outputs).items():
            _require(name in self._addresses, f"{name} has no address")
            shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            memory = device.view(self._addresses[name], math.prod(shape) * dtype.itemsize)
            tensors[name] = memory.view(dtype).reshape(shape)
        for name in engine._outputs:
            sharing = {
                other for other in tensors if other != name and np.may_share_memory(tensors[name], tensors[other])
            }
            alias = engine._aliases.get(name)
            _require(sharing == {alias} - {None}, f"{name} must share its memory with {alias} and nothing else")
            _require(not alias or self._addresses[alias] == self._addresses[name], f"{name} is not at {alias}")
        return tensors

    @_reports
    def execute_async_v3(self, stream):
        engine, state = self._engine, self._state
        _require(self._scratch, "the context has no device memory")
        _require(not self.infer_shapes(), "not all shapes are set")
        _require(self._group() or not engine._graph.collectives, "no communicator is set")
        _require(self._ran_in == state or not device.capturing(), "a new shape must run once before it is captured")
        tensors, self._ran_in = self._tensors(), state
        if _RTX and (kernel := (self._profile, self._shapes["position_ids"])) not in self._kernels:
            self._kernels.add(kernel)
            device.trace("compile")

        def work():
            assert self._state == state, "the context was changed while it ran"
            results = engine._graph.run({name: tensors[name].copy() for name in engine._inputs}, self._group())
            for name in engine._outputs:
                assert results[name].shape == tensors[name].shape
                tensors[name][...] = results[name]

        device.trace("execute", profile=self._profile)
        device.enqueue(stream, work, lambda: self._state == state)
