"""The engine's end of the connection from Triton's text model.

Each message is a line of JSON with the request's `id`. Stored exports have a copy of the model, so these are fixed:

- To the relay: `inputs`, `parameters` and `decoupled` for a new request, or `cancel`.
- To the model: `outputs`, with `final` false if more will follow, or `error` with a Triton error code as `code`.
"""

import asyncio
import json
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from pipeline.errors import Failed, Refused, RequestFailed, did_you_mean
from pipeline.serve.async_engine import AsyncEngine, collect_outputs
from pipeline.serve.errors import ServerBusy
from pipeline.serve.triton.tensors import INPUTS, format_outputs, prepare_requests
from pipeline.text import MIB, first_line

# In effect no limit. Triton has already read the whole request, so its size is checked against serve.max_body_mib.
MAX_LINE_BYTES = 2**40
_MAX_QUOTED_NAME_CHARS = 64
_Json = dict[str, Any]


class _ModelConnection:
    """The connection from one text model, with the task that answers each of its unfinished requests."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.tasks: dict[int, asyncio.Task[None]] = {}  # the task of each unfinished request, by the request's id

    def send(self, message: _Json) -> None:
        """Sends a message to the text model, or drops the message if the model has disconnected."""
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    def send_error(self, request_id: int, text: str, code: str) -> None:
        self.send({"id": request_id, "error": text, "code": code})


class Relay:
    """Answers the text models' requests from the engine."""

    def __init__(self, engine: AsyncEngine, chat: bool, max_body_mib: float) -> None:
        self._engine = engine
        self._chat = chat
        self._max_body_mib = max_body_mib
        self._in_flight: set[asyncio.Task[None]] = set()  # the unfinished requests of all connections
        self._is_draining = False

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers a text model's requests, and returns when it has closed its side and all have been answered."""
        connection = _ModelConnection(writer)
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                message = json.loads(line)
                if "cancel" not in message:
                    self._start_request(connection, message)
                elif message["id"] in connection.tasks:
                    connection.tasks[message["id"]].cancel()
        if connection.tasks:
            await asyncio.wait(connection.tasks.values())
        writer.close()

    async def drain(self) -> None:
        """Refuses new requests from now on, and waits for those in flight."""
        self._is_draining = True
        if self._in_flight:
            await asyncio.wait(self._in_flight)

    def _start_request(self, connection: _ModelConnection, message: _Json) -> None:
        """Starts the task that answers a request."""
        task = asyncio.create_task(self._answer(connection, message))
        connection.tasks[message["id"]] = task
        self._in_flight.add(task)
        task.add_done_callback(partial(self._finish_request, connection, message["id"]))

    def _finish_request(self, connection: _ModelConnection, request_id: int, task: asyncio.Task[None]) -> None:
        """Forgets a request whose task has ended and, if it was cancelled, sends its final response."""
        del connection.tasks[request_id]
        self._in_flight.remove(task)
        if task.cancelled():
            connection.send_error(request_id, "The request was cancelled.", "CANCELLED")

    async def _answer(self, connection: _ModelConnection, message: _Json) -> None:
        """Sends a request's outputs, or the error that ends it."""
        request_id = message["id"]
        try:
            await self._generate(connection, message)
        except Refused as refusal:
            connection.send_error(request_id, " ".join(refusal.problems), "INVALID_ARG")
        except ServerBusy as error:
            connection.send_error(request_id, str(error), "UNAVAILABLE")
        except RequestFailed as error:
            connection.send_error(request_id, str(error), "INTERNAL")
        except Exception as error:  # the client must get a response, whatever went wrong
            if not isinstance(error, Failed):
                traceback.print_exc()
            connection.send_error(request_id, f"The engine has failed: {first_line(error)}", "INTERNAL")

    async def _generate(self, connection: _ModelConnection, message: _Json) -> None:
        """Checks and prepares a request, submits it to the engine, and sends the formatted outputs."""
        request_id = message["id"]
        inputs = message["inputs"]
        self._check_request(message)
        requests = await asyncio.to_thread(prepare_requests, inputs, self._engine.preprocessor, self._chat)

        with self._engine.generate(requests) as batches:
            if not requests[0].stream:
                outputs = await collect_outputs(batches)
                connection.send({"id": request_id, "outputs": format_outputs(outputs, inputs)})
                return

            num_unfinished = len(requests)
            async for batch in batches:
                for output in batch:
                    if output.finish_reason is not None:
                        num_unfinished -= 1
                    tensors = format_outputs([output], inputs)
                    connection.send({"id": request_id, "outputs": tensors, "final": num_unfinished == 0})

    def _check_request(self, message: _Json) -> None:
        """Makes the checks that need no tokenizing. Raises Refused, or ServerBusy if the server cannot take more."""
        if self._is_draining:
            raise ServerBusy("The server is stopping.")
        _check_no_parameters(message["parameters"])

        inputs = message["inputs"]
        texts = inputs.get("text_input")
        if not texts:  # Triton does not check this if other inputs are given
            raise Refused("text_input is missing. Give the prompt under that name.")
        if sum(len(text.encode()) for (text,) in texts) > self._max_body_mib * MIB:
            raise Refused(f"text_input is larger than serve.max_body_mib={self._max_body_mib:g}. Split the request.")
        if not message["decoupled"] and [True] in inputs.get("stream", ()):
            raise Refused("This model gives one response to a request. To stream, call the model named ensemble.")
        self._engine.check_capacity(len(texts))


def _check_no_parameters(parameters: Iterable[str]) -> None:
    """Raises Refused for any parameter but Triton's own. Triton makes one of each unknown key of a /generate body."""
    input_names = [tensor.name for tensor in INPUTS]
    for name in parameters:
        if name.startswith("triton_"):
            continue
        if name in input_names:
            raise Refused(f"{name} is an input, not a parameter. Give it beside text_input.")
        quoted = name[:_MAX_QUOTED_NAME_CHARS]
        raise Refused(f"The parameter {quoted} is not supported.{did_you_mean(quoted, input_names)}")
