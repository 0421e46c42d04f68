"""The text model, which Triton's Python backend runs. This file is copied into each model repository.

The model passes tensors to a relay and back, as lines of JSON; relay.py describes the messages. It imports only
numpy, because Triton's Python may not be the engine's: the backend's stub needs numpy 1.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]

_CANCEL_POLL_S = 0.1


class TritonPythonModel:
    """The class that Triton's Python backend loads. Triton calls `initialize`, `execute` and `finalize`."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Connects to the relay, and starts the threads that read responses and watch for cancellations."""
        config = json.loads(arguments["model_config"])
        self._is_decoupled = triton.using_decoupled_model_transaction_policy(config)
        self._output_dtypes = {
            output["name"]: triton.triton_string_to_numpy(output["data_type"]) for output in config["output"]
        }
        self._relay = _connect_to_relay(Path(__file__).parent)
        self._senders: dict[int, Any] = {}  # the response sender of each unfinished request, by its id
        self._request_ids = count()
        self._relay_lock = threading.Lock()
        self._sender_lock = threading.Lock()  # a sender must not be used after its final response

        self._reader = threading.Thread(target=self._read_responses, daemon=True)
        self._reader.start()
        self._watcher = threading.Thread(target=self._watch_cancellations, daemon=True)
        self._watcher.start()

    def execute(self, requests: list[Any]) -> None:
        """Passes the requests to the relay without waiting, so that the next request can join the engine's batch."""
        for request in requests:
            request_id = next(self._request_ids)
            self._senders[request_id] = request.get_response_sender()
            try:
                message = {
                    "id": request_id,
                    "inputs": {tensor.name(): _to_rows(tensor.as_numpy()) for tensor in request.inputs()},
                    "parameters": json.loads(request.parameters()),
                    "decoupled": self._is_decoupled,
                }
                self._send_to_relay(message)
            except ValueError:
                self._respond({"id": request_id, "error": "A text input is not UTF-8.", "code": "INVALID_ARG"})
            except OSError:
                self._respond_engine_stopped(request_id)

    def finalize(self) -> None:
        """Tells the relay that no more requests will come, and waits for the last responses."""
        with suppress(OSError):
            self._relay.shutdown(socket.SHUT_WR)
        self._reader.join()
        self._watcher.join()

    def _send_to_relay(self, message: dict[str, Any]) -> None:
        with self._relay_lock:
            self._relay.sendall(json.dumps(message).encode() + b"\n")

    def _read_responses(self) -> None:
        """Passes the relay's messages to the clients until the relay closes, then fails the unfinished requests."""
        with suppress(OSError), self._relay.makefile("rb") as lines:
            for line in lines:
                self._respond(json.loads(line))
        for request_id in list(self._senders):
            self._respond_engine_stopped(request_id)

    def _respond_engine_stopped(self, request_id: int) -> None:
        self._respond({"id": request_id, "error": "The engine has stopped.", "code": "UNAVAILABLE"})

    def _respond(self, message: dict[str, Any]) -> None:
        """Sends one of the relay's messages to its client, unless the request has already had its final response."""
        if "error" in message:
            error = triton.TritonError(message["error"], getattr(triton.TritonError, message["code"]))
            response = triton.InferenceResponse(error=error)
        else:
            tensors = [_to_tensor(name, rows, self._output_dtypes[name]) for name, rows in message["outputs"].items()]
            response = triton.InferenceResponse(tensors)

        with self._sender_lock:
            if message.get("final", True):
                sender = self._senders.pop(message["id"], None)
                flags = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            else:
                sender = self._senders.get(message["id"])
                flags = 0
            if sender:
                sender.send(response, flags)

    def _watch_cancellations(self) -> None:
        """Tells the relay about cancelled requests. It polls, because Triton has no callback for them."""
        while self._reader.is_alive():
            time.sleep(_CANCEL_POLL_S)
            for request_id in list(self._senders):
                with self._sender_lock:
                    sender = self._senders.get(request_id)
                    is_cancelled = sender is not None and sender.is_cancelled()
                if is_cancelled:
                    with suppress(OSError):
                        self._send_to_relay({"id": request_id, "cancel": True})


def _connect_to_relay(folder: Path) -> socket.socket:
    """Returns a connection to the relay. In leader mode, which terms.json marks, the relay starts here."""
    if (folder / "terms.json").exists():
        sys.path += [path for path in os.environ.get("PIPELINE_PYTHONPATH", "").split(os.pathsep) if path]
        from pipeline.serve.triton.executor import start_relay

        return start_relay(folder, triton)

    socket_name = os.environ.get("PIPELINE_RELAY")
    if not socket_name:
        raise triton.TritonModelException("This model relays to running ranks. Start it with launch.sh.")
    relay = socket.socket(socket.AF_UNIX)
    relay.connect("\0" + socket_name)
    return relay


def _to_rows(array: Any) -> list[list[Any]]:
    """Returns a 2-D input tensor as lists that JSON can hold."""
    if array.dtype == object:
        return [[text.decode() for text in row] for row in array]
    if array.dtype == np.float32:  # through text, so that 0.8 stays 0.8 as it does on the command line
        return [[float(str(number)) for number in row] for row in array]
    return list(array.tolist())


def _to_tensor(name: str, rows: list[list[Any]], dtype: Any) -> Any:
    """Returns rows from the relay as an output tensor."""
    if dtype == np.object_:
        rows = [[text.encode() for text in row] for row in rows]
    return triton.Tensor(name, np.array(rows, dtype))
