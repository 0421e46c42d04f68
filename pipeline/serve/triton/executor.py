"""In leader mode Triton loads the engine as a model of its own. This runs inside the text model, and calls that one."""

import asyncio
import socket
import threading
from pathlib import Path
from typing import Any

from pipeline.backends import backend
from pipeline.models import tokenizer
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.triton.relay import LINE_LIMIT, Relay
from pipeline.serve.triton.repository import ENGINE_MODEL, SETTINGS_FILE, SETTINGS_VERSION, TextModelSettings
from pipeline.store.files import read_versioned


def start_relay(folder: Path, triton: Any) -> socket.socket:
    """The text model's end of a connection to a relay in this process. `triton` is the Python backend's module."""
    stored = read_versioned(folder / SETTINGS_FILE, TextModelSettings, SETTINGS_VERSION)
    words = tokenizer.from_files(tokenizer.engine_files(folder))
    clients = RequestPreprocessor(stored.engine, stored.generation, stored.prompts, words)
    native = backend(stored.engine.backend).triton
    assert native, "only a backend that has one writes this file"
    engine = native.client(stored.engine, clients.tokenizer, triton, ENGINE_MODEL)
    relay = Relay(AsyncEngine(clients, engine, stored.max_queue), stored.chat, stored.max_body_mib)
    theirs, ours = socket.socketpair()

    async def attend() -> None:
        await relay.attend(*await asyncio.open_unix_connection(sock=ours, limit=LINE_LIMIT))

    threading.Thread(target=asyncio.run, args=(attend(),), daemon=True).start()
    return theirs
