"""Writes each rank's folder: its weights, and its graph in pieces that end at an all-reduce."""

from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path

import onnx
from onnx import helper

from pipeline.backends.onnxruntime.dialect import CpuDialect
from pipeline.backends.onnxruntime.formats import CARRIED
from pipeline.graph.onnx.dialect import ALL_REDUCE
from pipeline.graph.onnx.ops import write_decoder
from pipeline.models.checkpoint import rank_file
from pipeline.models.sharding import shards
from pipeline.models.tensors import read_safetensors
from pipeline.spec.artifacts import EngineSpec

_PARTIAL = "partial_"  # starts the name of what a piece hands to the all-reduce
_REDUCED = "reduced_"  # starts the name of what the next piece gets back


def build_engine(
    engine: EngineSpec, checkpoint: Path, folder: Path, report_progress: Callable[[int, int], None]
) -> None:
    """Writes each rank's folder under `folder`, and reports progress after each tensor."""
    tensors_by_shard = {
        shard: read_safetensors(rank_file(checkpoint, shard.rank)) for shard in shards(engine.model, engine.parallel)
    }
    num_tensors = sum(map(len, tensors_by_shard.values()))
    num_done = count(1)

    def on_tensor() -> None:
        report_progress(next(num_done), num_tensors)

    for shard, tensors in tensors_by_shard.items():
        rank_dir = folder / f"rank{shard.rank}"
        rank_dir.mkdir()
        model = write_decoder(CpuDialect, engine, shard, tensors, rank_dir / "weights.bin", on_tensor)
        pieces = cut_at_all_reduces(model, onnx.TensorProto.FLOAT, engine.model.hidden_size)
        for index, piece in enumerate(pieces):
            (rank_dir / f"piece{index:04}.onnx").write_bytes(piece.SerializeToString())


def cut_at_all_reduces(model: onnx.ModelProto, data_type: int, hidden_size: int) -> list[onnx.ModelProto]:
    """Returns the graph as one model for each stretch between all-reduces, in order. Renames values in `model` too.

    Only two values may cross from a piece to the next: the hidden state, and a residual that joins it later.
    """
    node_groups, new_names = _group_nodes(model.graph)
    crossing = [
        helper.make_tensor_value_info(name, data_type, ("rows", "tokens", hidden_size))
        for name in dict.fromkeys(new_names.values())
    ]
    inputs = [*model.graph.input, *(value for value in crossing if not value.name.startswith(_PARTIAL))]
    outputs = [*model.graph.output, *(value for value in crossing if not value.name.startswith(_REDUCED))]
    opsets = [opset for opset in model.opset_import if opset.domain != "trt"]

    pieces = []
    for index, nodes in enumerate(node_groups):
        for node in nodes:
            node.input[:] = [new_names.get(name, name) for name in node.input]
            node.output[:] = [new_names.get(name, name) for name in node.output]
        read = _input_names(nodes)
        written = _output_names(nodes)
        graph = helper.make_graph(
            nodes,
            f"piece{index}",
            [value for value in inputs if value.name in read],
            [value for value in outputs if value.name in written],
            [tensor for tensor in model.graph.initializer if tensor.name in read],
        )
        pieces.append(helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version))
    return pieces


def _group_nodes(graph: onnx.GraphProto) -> tuple[list[list[onnx.NodeProto]], dict[str, str]]:
    """Returns the nodes between all-reduces, and the new name of each value that crosses from a group to the next."""
    groups: list[list[onnx.NodeProto]] = [[]]
    new_names: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == ALL_REDUCE:
            new_names[node.input[0]] = f"{_PARTIAL}{len(groups)}"
            new_names[node.output[0]] = f"{_REDUCED}{len(groups)}"
            groups.append([])
        else:
            groups[-1].append(node)
    for index, (nodes, next_nodes) in enumerate(pairwise(groups)):
        for name in _output_names(nodes) & _input_names(next_nodes):
            new_names[name] = CARRIED[index % 2]
    return groups, new_names


def _input_names(nodes: list[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.input}


def _output_names(nodes: list[onnx.NodeProto]) -> set[str]:
    """Returns the names that the nodes write. An output that is left out has an empty name, which is skipped."""
    return {name for node in nodes for name in node.output if name}
