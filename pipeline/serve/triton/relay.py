"""The engine's end of the connection from Triton's text model, whose tensors are named as in NVIDIA's ensemble."""

import asyncio
import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from pipeline.backends import Tensor, backend
from pipeline.errors import Failed, Refused, RequestFailed
from pipeline.requests.messages import UnreadableInput, read_json
from pipeline.requests.schemas import ANY_OBJECT
from pipeline.serve.async_engine import AsyncEngine, Busy, SequenceOutput, whole_answers
from pipeline.serve.options import OWNER_FIELDS
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import GenerateRequest, PromptRow
from pipeline.text import MIB, first_line, nearest

Rows = Mapping[str, list[list[Any]]]  # each tensor has a row for each prompt


_NOT_ALWAYS_NATIVE = ("frequency_penalty", "presence_penalty", "min_p")
_GUIDE_TYPE, _GUIDE = "guided_decoding_guide_type", "guided_decoding_guide"
_SETTINGS = (
    Tensor("max_tokens", "INT32"),
    Tensor("beam_width", "INT32"),
    Tensor("temperature", "FP32"),
    Tensor("top_k", "INT32"),
    Tensor("top_p", "FP32"),
    Tensor("length_penalty", "FP32"),
    Tensor("repetition_penalty", "FP32"),
    *(Tensor(name, "FP32") for name in _NOT_ALWAYS_NATIVE),
    Tensor("seed", "UINT64"),
    Tensor("random_seed", "UINT64"),  # its name in older releases
    Tensor("ignore_eos", "BOOL"),
    Tensor("skip_special_tokens", "BOOL"),
    *(Tensor(name, "STRING") for name in OWNER_FIELDS),
)
INPUTS = (
    Tensor("text_input", "STRING"),
    *_SETTINGS,
    Tensor("stop_words", "STRING", (-1,)),
    Tensor("chat_template_kwargs", "STRING"),  # a JSON object
    Tensor(_GUIDE_TYPE, "STRING"),
    Tensor(_GUIDE, "STRING"),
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
LINE_LIMIT = 2**40  # Triton has read the whole request by now, so its size is judged as a request, not as a line
Json = dict[str, Any]


def prepare_requests(inputs: Rows, clients: RequestPreprocessor, chat: bool) -> list[GenerateRequest]:
    if len({flag for (flag,) in inputs.get("stream", ())}) > 1:
        raise Refused("stream differs between the prompts. Give them all the same.")
    rows = (dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True))
    return [_request(row, clients, chat) for row in rows]


def _request(row: Mapping[str, list[Any]], clients: RequestPreprocessor, chat: bool) -> GenerateRequest:
    if any(row.get("bad_words", ())):
        raise Refused("bad_words is not supported. Drop it, or leave it empty.")
    if row.get("exclude_input_in_output") == [False]:
        raise Refused("exclude_input_in_output=false is not supported: text_output holds only new text. Drop it.")
    if other := set(row.get("end_id", ())) - set(ends := clients.engine.end_token_ids):
        raise Refused(f"end_id={other.pop()} is not among the model's end tokens, {list(ends)}. Use stop_words.")
    asked = {name: row[name][0] for name, _, _ in _SETTINGS if name in row}
    if native := backend(clients.engine.backend).triton:
        lacking = {*_NOT_ALWAYS_NATIVE} - {tensor.name for tensor in native.inputs}
        if name := min(filter(asked.get, lacking), default=None):
            raise Refused(f"{name} is not supported by Triton's {native.name} backend. Drop it.")
    asked |= _schema(row)
    if stops := [stop for stop in row.get("stop_words", ()) if stop]:
        asked["stop_words"] = stops
    return replace(clients.request(_prompt(row, chat), asked, chat=chat), stream=row.get("stream") == [True])


def _schema(row: Mapping[str, list[Any]]) -> dict[str, Any]:
    match row.get(_GUIDE_TYPE, [""])[0], row.get(_GUIDE, [""])[0]:
        case "", "":
            return {}
        case "json", "":
            return {"json_schema": ANY_OBJECT}
        case "json_schema", guide if guide:
            return {"json_schema": guide}
    raise Refused(f"{_GUIDE_TYPE} takes json, or json_schema with the schema as {_GUIDE}. Give one of those.")


def _prompt(row: Mapping[str, list[Any]], chat: bool) -> PromptRow:
    try:
        args = read_json(row.get("chat_template_kwargs", [""])[0] or {}, dict, "a value", "for chat_template_kwargs")
    except UnreadableInput as error:
        raise Refused(f"The request {error}.") from None
    if args and not chat:
        raise Refused("chat_template_kwargs has no effect, since this server applies no chat template. Drop it.")
    return PromptRow(row["text_input"][0], chat_template_kwargs=args)


def outputs_of(pieces: Sequence[SequenceOutput], inputs: Rows) -> Rows:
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


class Relay:
    def __init__(self, service: AsyncEngine, chat: bool, max_body_mib: float) -> None:
        self._service, self._chat, self._max_body_mib = service, chat, max_body_mib
        self._in_hand: set[asyncio.Task[None]] = set()
        self._draining = False

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Returns when the model has no more to ask and all that it asked has been answered."""
        tasks: dict[int, asyncio.Task[None]] = {}

        def reply(message: Json) -> None:
            if not writer.is_closing():
                writer.write(json.dumps(message).encode() + b"\n")

        def begin(message: Json) -> None:
            task = tasks[message["id"]] = asyncio.create_task(self._answer(message, reply))
            self._in_hand.add(task)
            task.add_done_callback(lambda _: finish(message["id"]))

        def finish(number: int) -> None:
            self._in_hand.remove(task := tasks.pop(number))
            if task.cancelled():
                reply({"id": number, "error": "The request was cancelled.", "code": "CANCELLED"})

        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                if "cancel" not in (message := json.loads(line)):
                    begin(message)
                elif task := tasks.get(message["id"]):
                    task.cancel()
        if tasks:
            await asyncio.wait(tasks.values())
        writer.close()

    async def drain(self) -> None:
        self._draining = True
        if self._in_hand:
            await asyncio.wait(self._in_hand)

    async def _answer(self, message: Json, reply: Callable[[Json], None]) -> None:
        try:
            await self._generate(message, reply)
        except Refused as refusal:
            reply({"id": message["id"], "error": " ".join(refusal.problems), "code": "INVALID_ARG"})
        except Busy as busy:
            reply({"id": message["id"], "error": str(busy), "code": "UNAVAILABLE"})
        except RequestFailed as failure:
            reply({"id": message["id"], "error": str(failure), "code": "INTERNAL"})
        except Exception as error:  # the client must hear something, whatever went wrong
            if not isinstance(error, Failed):
                traceback.print_exc()
            reply({"id": message["id"], "error": f"The engine has failed: {first_line(error)}", "code": "INTERNAL"})

    async def _generate(self, message: Json, reply: Callable[[Json], None]) -> None:
        inputs = message["inputs"]
        self._check(message)
        requests = await asyncio.to_thread(prepare_requests, inputs, self._service.clients, self._chat)
        with self._service.generating(requests) as batches:
            if not requests[0].stream:
                reply({"id": message["id"], "outputs": outputs_of(await whole_answers(batches), inputs)})
                return
            unfinished = len(requests)
            async for batch in batches:
                for piece in batch:
                    unfinished -= piece.finish_reason is not None
                    reply({"id": message["id"], "outputs": outputs_of([piece], inputs), "final": not unfinished})

    def _check(self, message: Json) -> None:
        inputs = message["inputs"]
        if self._draining:
            raise Busy("The server is stopping.")
        # Triton turns the keys of a /generate body that are not inputs into parameters.
        for name in [name for name in message["parameters"] if not name.startswith("triton_")]:
            if name in (known := [tensor.name for tensor in INPUTS]):
                raise Refused(f"{name} is an input, not a parameter. Give it beside text_input.")
            guess = nearest(name[:64], known)
            raise Refused(f"The parameter {name[:64]} is not supported." + f" Did you mean {guess}?" * bool(guess))
        if not inputs.get("text_input"):  # Triton does not see to that, where other inputs are given
            raise Refused("text_input is missing. Give the prompt under that name.")
        if sum(len(text.encode()) for (text,) in inputs["text_input"]) > self._max_body_mib * MIB:
            raise Refused(f"text_input is larger than serve.max_body_mib={self._max_body_mib:g}. Split the request.")
        if not message["decoupled"] and [True] in inputs.get("stream", ()):
            raise Refused("This model gives one response to a request. To stream, ask the model named ensemble.")
        self._service.check_room(len(inputs["text_input"]))
