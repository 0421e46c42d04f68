"""The text model's inputs and outputs, named as in TensorRT-LLM's ensemble, and what they mean to the engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.backends import Tensor
from pipeline.errors import Refused
from pipeline.serve.clients import ClientRequests
from pipeline.serve.service import Piece
from pipeline.spec.work import GenerateRequest

Rows = Mapping[str, list[list[Any]]]  # each tensor has a row for each prompt


_SETTINGS = (
    Tensor("max_tokens", "INT32"),
    Tensor("beam_width", "INT32"),
    Tensor("temperature", "FP32"),
    Tensor("top_k", "INT32"),
    Tensor("top_p", "FP32"),
    Tensor("length_penalty", "FP32"),
    Tensor("repetition_penalty", "FP32"),
    Tensor("seed", "UINT64"),
    Tensor("random_seed", "UINT64"),  # its name in older releases
    Tensor("ignore_eos", "BOOL"),
)
INPUTS = (
    Tensor("text_input", "STRING"),
    *_SETTINGS,
    Tensor("stop_words", "STRING", (-1,)),
    Tensor("stream", "BOOL"),
    Tensor("pad_id", "INT32"),
    # NVIDIA's sample clients always send these. They are accepted where they ask for nothing new.
    Tensor("bad_words", "STRING", (-1,)),
    Tensor("end_id", "INT32"),
    Tensor("exclude_input_in_output", "BOOL"),
)
OUTPUTS = (
    Tensor("text_output", "STRING", (-1,)),
    Tensor("output_ids", "INT32", (-1,)),
    Tensor("finish_reason", "STRING"),
    Tensor("batch_index", "INT32"),
)


def requests_in(inputs: Rows, clients: ClientRequests, chat: bool) -> list[GenerateRequest]:
    if len({flag for (flag,) in inputs.get("stream", ())}) > 1:
        raise Refused("stream differs between the prompts. Give them all the same.")
    rows = (dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True))
    return [_request(row, clients, chat) for row in rows]


def _request(row: Mapping[str, list[Any]], clients: ClientRequests, chat: bool) -> GenerateRequest:
    if any(row.get("bad_words", ())):
        raise Refused("bad_words is not supported. Drop it, or leave it empty.")
    if row.get("exclude_input_in_output") == [False]:
        raise Refused("exclude_input_in_output=false is not supported: text_output holds only new text. Drop it.")
    if other := set(row.get("end_id", ())) - set(ends := clients.engine.end_token_ids):
        raise Refused(f"end_id={other.pop()} is not among the model's end tokens, {list(ends)}. Use stop_words.")
    asked = {name: row[name][0] for name, _, _ in _SETTINGS if name in row}
    if stops := [stop for stop in row.get("stop_words", ()) if stop]:
        asked["stop_words"] = stops
    return replace(clients.request(row["text_input"][0], asked, chat=chat), stream=row.get("stream") == [True])


def outputs_of(pieces: Sequence[Piece], inputs: Rows) -> Rows:
    longest = max(len(piece.token_ids) for piece in pieces)
    pads = [inputs["pad_id"][piece.number] if "pad_id" in inputs else [-1] for piece in pieces]
    return {
        "text_output": [[piece.text] for piece in pieces],
        "output_ids": [
            [*piece.token_ids, *pad * (longest - len(piece.token_ids))] for piece, pad in zip(pieces, pads, strict=True)
        ],
        "finish_reason": [[piece.finish_reason or ""] for piece in pieces],
        "batch_index": [[piece.number] for piece in pieces],
    }
