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

# What a piece hands to the all-reduce, and what the next one gets back, have names that start so.
PARTIAL, REDUCED = "partial_", "reduced_"


def build_engine(engine: EngineSpec, checkpoint: Path, folder: Path, progress: Callable[[int, int], None]) -> None:
    ranks = {
        shard: read_safetensors(rank_file(checkpoint, shard.rank)) for shard in shards(engine.model, engine.parallel)
    }
    done, total = count(1), sum(map(len, ranks.values()))
    for shard, tensors in ranks.items():
        (rank_dir := folder / f"rank{shard.rank}").mkdir()
        model = write_decoder(
            CpuDialect, engine, shard, tensors, rank_dir / "weights.bin", lambda: progress(next(done), total)
        )
        for index, piece in enumerate(cut_at_all_reduces(model, onnx.TensorProto.FLOAT, engine.model.hidden_size)):
            (rank_dir / f"piece{index:04}.onnx").write_bytes(piece.SerializeToString())


def cut_at_all_reduces(model: onnx.ModelProto, data_type: int, hidden_size: int) -> list[onnx.ModelProto]:
    """The pieces in order. Only the hidden state may cross from one to the next, and a residual that joins it later."""
    groups: list[list[onnx.NodeProto]] = [[]]
    renamed: dict[str, str] = {}
    for node in model.graph.node:
        if node.op_type == ALL_REDUCE:
            renamed |= {node.input[0]: f"{PARTIAL}{len(groups)}", node.output[0]: f"{REDUCED}{len(groups)}"}
            groups.append([])
        else:
            groups[-1].append(node)
    for index, (nodes, following) in enumerate(pairwise(groups)):
        for name in {name for node in nodes for name in node.output if name} & {
            n for node in following for n in node.input
        }:
            renamed[name] = CARRIED[index % 2]
    crossing = [
        helper.make_tensor_value_info(name, data_type, ("rows", "tokens", hidden_size))
        for name in dict.fromkeys(renamed.values())
    ]
    inputs = [*model.graph.input, *(value for value in crossing if not value.name.startswith(PARTIAL))]
    outputs = [*model.graph.output, *(value for value in crossing if not value.name.startswith(REDUCED))]
    opsets = [opset for opset in model.opset_import if opset.domain != "trt"]

    pieces: list[onnx.ModelProto] = []
    for nodes in groups:
        for node in nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        read = {name for node in nodes for name in node.input}
        written = {name for node in nodes for name in node.output}
        graph = helper.make_graph(
            nodes,
            f"piece{len(pieces)}",
            [value for value in inputs if value.name in read],
            [value for value in outputs if value.name in written],
            [tensor for tensor in model.graph.initializer if tensor.name in read],
        )
        pieces.append(helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version))
    return pieces
