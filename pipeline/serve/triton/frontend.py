"""A real tritonserver in front of the engine: relaying to our ranks, or in leader mode as the ranks themselves."""

import asyncio
import http.client
import json
import os
import secrets
import shlex
import socket
import struct
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.config.schema import ServeSettings
from pipeline.errors import Failed
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.ports import ReservedPorts, url
from pipeline.serve.triton.gateway import UNAVAILABLE, Gateway
from pipeline.serve.triton.process import (
    TritonProcess,
    leader_command,
    limit_arguments,
    new_shm_prefix,
    server_arguments,
    shm_argument,
)
from pipeline.serve.triton.relay import LINE_LIMIT, Relay
from pipeline.serve.triton.repository import ENGINE, MODELS, TEXT_MODEL, UNARY_MODEL, applies_template, write_repository
from pipeline.spec.plan import Plan
from pipeline.store.files import absolute
from pipeline.store.records import RunFolder
from pipeline.system.listeners import confine_to_loopback

_FLUSH_S = 3  # for Triton to pass on the last answers. It waits for idle HTTP connections too, so not for longer
_EXIT_S = 2 * _FLUSH_S
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class TritonFront:
    def __init__(
        self,
        plan: Plan,
        settings: ServeSettings,
        folder: RunFolder,
        server: str,
        ports: ReservedPorts,
        key: str | None,
        service: AsyncEngine | None,  # None in leader mode
    ) -> None:
        self._plan, self._settings, self._server, self._ports, self._key = plan, settings, server, ports, key
        self._log = folder.logs / "triton.log"
        self._relay = Relay(service, applies_template(plan), settings.max_body_mib) if service else None
        self._listener: asyncio.Server | None = None
        self._triton: TritonProcess | None = None
        self._sockets = TemporaryDirectory(prefix="pipeline-triton-")  # a record's path is too long for a socket
        self._gateway = Gateway(settings, key, Path(self._sockets.name))
        self._model_lost = self._stopping = False
        self._models = absolute(settings.repository) if settings.repository else folder.path / "triton" / MODELS
        if not settings.repository:
            write_repository(plan, settings, self._models)
            if not service:
                (self._models.parent / ENGINE).symlink_to(str(plan.stages["build"].path))

    async def start(self) -> Mapping[str, str]:
        host, ports, shm = self._ports.host, self._ports.numbers, new_shm_prefix()
        timeout = _FLUSH_S if self._relay else self._settings.drain_timeout_s
        arguments = server_arguments(self._models.name, self._sockets.name, host, ports, timeout)
        arguments += await asyncio.to_thread(limit_arguments, self._server, self._settings.max_body_mib)
        if self._relay:
            # An abstract socket, which no kill can leave behind.
            env = {"PIPELINE_RELAY": (address := f"pipeline-{secrets.token_hex(16)}")}
            self._listener = await asyncio.start_unix_server(self._attend, "\0" + address, limit=LINE_LIMIT)
            command = [self._server, *arguments, shm_argument(shm)]
        else:
            env = {"PIPELINE_PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])}
            command = list(leader_command(self._server, arguments, self._plan.world_size, shm))
        self._log.write_bytes(os.fsencode(shlex.join(command)) + b"\n")
        self._ports.close()
        self._triton = TritonProcess(command, env, self._models.parent, self._log, shm)
        await self._gateway.start(host, ports)
        await self._first_answer(self._triton)
        names = {"port": ("url", "http://"), "grpc_port": ("grpc", ""), "metrics_port": ("metrics", "http://")}
        where = {names[name][0]: url(host, number, names[name][1]) for name, number in ports.items()}
        return where | {"model": f"{TEXT_MODEL} (generate and streams), {UNARY_MODEL} (infer)"}

    def failure(self) -> Failed | None:
        if not self._triton or self._stopping:
            return None
        if self._model_lost:
            return self._triton.exited() or self._triton.failure("has lost its text model.")
        return self._triton.exited()

    async def drain(self) -> None:
        await (self._relay.drain() if self._relay else self._stop())

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop(), _EXIT_S)
        finally:
            if self._triton:
                self._triton.close()
            if self._listener:
                self._listener.close()
            await self._gateway.close()
            self._sockets.cleanup()

    async def _stop(self) -> None:
        self._stopping = True
        if self._triton:
            await self._triton.stop(under_mpirun=not self._relay)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if self._relay and struct.unpack("iII", credentials)[1] == os.geteuid():  # such a socket has no permissions
            with suppress(asyncio.CancelledError):  # the loop is closing, and would report it as an error
                await self._relay.attend(reader, writer)
            self._model_lost = True
        writer.close()

    async def _first_answer(self, triton: TritonProcess) -> None:
        """A model can be READY and yet unable to answer, so it is asked for a token."""
        timeout = self._plan.launch.stall_timeout_s
        try:
            async with asyncio.timeout(timeout):
                while (answer := await asyncio.to_thread(self._ask)) is None:
                    triton.note_family()
                    if not self._relay:
                        confine_to_loopback(triton.process.pid)  # mpirun
                    await asyncio.sleep(0.2)
        except TimeoutError:
            raise triton.failure(f"gave no answer within launch.stall_timeout_s={timeout:g}.") from None
        triton.note_family()
        if "text_output" not in answer and "The prompt has" not in answer:  # very tight limits refuse even this
            raise triton.failure(
                f"started, but cannot answer: {answer[:300]}\nIts Python backend may need numpy 1. "
                "`pipeline install-triton` makes a copy that has it."
            )

    def _ask(self) -> str | None:
        host = _WILDCARDS.get(self._ports.host, self._ports.host)
        body = json.dumps({"text_input": "a", "max_tokens": 1})
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        connection = http.client.HTTPConnection(host, self._ports.numbers["port"], self._plan.launch.stall_timeout_s)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("POST", f"/v2/models/{TEXT_MODEL}/generate", body, headers)
            response = connection.getresponse()
            if response.status != UNAVAILABLE:
                return response.read().decode(errors="replace")
        return None
