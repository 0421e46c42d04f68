"""The relay in leader mode, where it runs inside the text model and calls the Triton model that holds the engine.

Stored exports import `start_relay` from this module, so neither name may change.
"""

import asyncio
import socket
import threading
from pathlib import Path
from typing import Any

from pipeline.backends import get_backend
from pipeline.models import tokenizer
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.triton.relay import MAX_LINE_BYTES, Relay
from pipeline.serve.triton.repository import ENGINE_MODEL, read_text_model_settings


def start_relay(folder: Path, triton: Any) -> socket.socket:
    """Starts a relay in a thread, and returns the text model's end of the connection to it.

    `folder` is the text model's version folder, and `triton` is the module triton_python_backend_utils.
    """
    settings = read_text_model_settings(folder)
    model_tokenizer = tokenizer.from_files(tokenizer.engine_files(folder))
    preprocessor = RequestPreprocessor(settings.engine, settings.generation, settings.prompts, model_tokenizer)

    native_backend = get_backend(settings.engine.backend).exporter.triton
    assert native_backend, "the settings file is written only in leader mode"
    submitter = native_backend.client(settings.engine, model_tokenizer, triton, ENGINE_MODEL)
    relay = Relay(AsyncEngine(preprocessor, submitter, settings.max_queue), settings.chat, settings.max_body_mib)

    model_end, relay_end = socket.socketpair()
    threading.Thread(target=asyncio.run, args=(_run_relay(relay, relay_end),), daemon=True).start()
    return model_end


async def _run_relay(relay: Relay, sock: socket.socket) -> None:
    """Answers the text model's requests on the socket until the model closes its end."""
    reader, writer = await asyncio.open_unix_connection(sock=sock, limit=MAX_LINE_BYTES)
    await relay.handle_connection(reader, writer)
