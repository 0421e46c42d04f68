"""Runs a tritonserver and its gateway as the frontend of `pipeline serve`, in relay mode or in leader mode."""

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
from pipeline.serve.errors import CONTEXT_OVERFLOW_PHRASE
from pipeline.serve.ports import ReservedPorts, format_address
from pipeline.serve.triton.gateway import TRITON_UNAVAILABLE, Gateway
from pipeline.serve.triton.process import (
    TritonProcess,
    input_limit_arguments,
    leader_command,
    new_shm_prefix,
    server_arguments,
    shm_argument,
)
from pipeline.serve.triton.relay import MAX_LINE_BYTES, Relay
from pipeline.serve.triton.repository import (
    ENGINE_DIR,
    MODELS_DIR,
    TEXT_MODEL,
    UNARY_MODEL,
    applies_chat_template,
    write_repository,
)
from pipeline.spec.plan import Plan
from pipeline.store.files import absolute
from pipeline.store.records import RunFolder
from pipeline.system.listeners import confine_to_loopback

# Time for Triton to send the last responses. It is short because Triton waits for idle HTTP connections too.
_FLUSH_TIMEOUT_S = 3
_EXIT_TIMEOUT_S = 2 * _FLUSH_TIMEOUT_S
_READY_POLL_S = 0.2
_MAX_QUOTED_CHARS = 300
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PEER_CREDENTIALS = struct.Struct("iII")  # the layout of SO_PEERCRED: pid, uid and gid


class TritonFrontend:
    """Starts and stops Triton. `Frontend` in lifecycle.py describes the methods. `engine` is None in leader mode."""

    def __init__(
        self,
        plan: Plan,
        settings: ServeSettings,
        folder: RunFolder,
        tritonserver: str,
        ports: ReservedPorts,
        api_key: str | None,
        engine: AsyncEngine | None,
    ) -> None:
        """Writes the model repository into the record's folder, unless `serve.repository` gives one."""
        self._plan = plan
        self._settings = settings
        self._tritonserver = tritonserver
        self._ports = ports
        self._api_key = api_key
        self._log_file = folder.logs / "triton.log"

        self._is_leader_mode = engine is None
        self._relay = Relay(engine, applies_chat_template(plan), settings.max_body_mib) if engine else None
        self._relay_server: asyncio.Server | None = None
        self._triton: TritonProcess | None = None
        self._socket_dir = TemporaryDirectory(prefix="pipeline-triton-")  # a record's path is too long for a socket
        self._gateway = Gateway(settings, api_key, Path(self._socket_dir.name))
        self._has_lost_model = False
        self._is_stopping = False

        if settings.repository:
            self._models_dir = absolute(settings.repository)
        else:
            self._models_dir = folder.path / "triton" / MODELS_DIR
            write_repository(plan, settings, self._models_dir)
            if self._is_leader_mode:
                (self._models_dir.parent / ENGINE_DIR).symlink_to(str(plan.stages["build"].path))

    async def start(self) -> Mapping[str, str]:
        """Starts Triton and the gateway, waits for a first answer, and returns the addresses and the models' names."""
        shm_prefix = new_shm_prefix()
        command = await self._build_command(shm_prefix)
        if self._is_leader_mode:
            package_root = str(Path(__file__).parents[3])
            env = {"PIPELINE_PYTHONPATH": os.pathsep.join([package_root, *sys.path])}
        else:
            env = {"PIPELINE_RELAY": await self._start_relay_server()}

        self._log_file.write_bytes(os.fsencode(shlex.join(command)) + b"\n")
        self._ports.close()
        self._triton = TritonProcess(command, env, self._models_dir.parent, self._log_file, shm_prefix)
        await self._gateway.start(self._ports.host, self._ports.numbers)
        await self._wait_until_answering(self._triton)
        return self._describe_addresses()

    def failure(self) -> Failed | None:
        """Returns an error if Triton has exited or lost its text model without being told to stop, or else None."""
        if not self._triton or self._is_stopping:
            return None
        error = self._triton.exit_error()
        if error is None and self._has_lost_model:
            return self._triton.failure("has lost its text model.")
        return error

    async def drain(self) -> None:
        """Refuses new requests and waits for those in flight. In leader mode this stops Triton, which does both."""
        if self._relay:
            await self._relay.drain()
        else:
            await self._stop_triton()

    async def close(self) -> None:
        """Asks Triton to stop, kills it after a short wait, and closes the gateway."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_triton(), _EXIT_TIMEOUT_S)
        finally:
            if self._triton:
                self._triton.close()
            if self._relay_server:
                self._relay_server.close()
            await self._gateway.close()
            self._socket_dir.cleanup()

    async def _build_command(self, shm_prefix: str) -> list[str]:
        """Returns the command that starts Triton: one server in relay mode, or mpirun in leader mode."""
        exit_timeout_s = self._settings.drain_timeout_s if self._is_leader_mode else _FLUSH_TIMEOUT_S
        arguments = server_arguments(
            self._models_dir.name, self._socket_dir.name, self._ports.host, self._ports.numbers, exit_timeout_s
        )
        arguments += await asyncio.to_thread(input_limit_arguments, self._tritonserver, self._settings.max_body_mib)
        if self._is_leader_mode:
            return leader_command(self._tritonserver, arguments, self._plan.world_size, shm_prefix)
        return [self._tritonserver, *arguments, shm_argument(shm_prefix)]

    async def _start_relay_server(self) -> str:
        """Listens for the text model on an abstract socket, which a kill cannot leave behind. Returns its name."""
        name = f"pipeline-{secrets.token_hex(16)}"
        self._relay_server = await asyncio.start_unix_server(self._handle_model, "\0" + name, limit=MAX_LINE_BYTES)
        return name

    async def _handle_model(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Passes a text model's connection to the relay and, when that connection ends, marks the model as lost.

        A connection from another user is closed at once, since an abstract socket has no file permissions.
        """
        sock = writer.get_extra_info("socket")
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        _, peer_uid, _ = _PEER_CREDENTIALS.unpack(credentials)
        if self._relay and peer_uid == os.geteuid():
            with suppress(asyncio.CancelledError):  # the loop is closing, and would report this as an error
                await self._relay.handle_connection(reader, writer)
            self._has_lost_model = True
        writer.close()

    async def _stop_triton(self) -> None:
        """Asks Triton to stop and waits for it, without reporting its exit as a failure."""
        self._is_stopping = True
        if self._triton:
            await self._triton.stop(under_mpirun=self._is_leader_mode)

    async def _wait_until_answering(self, triton: TritonProcess) -> None:
        """Waits until Triton answers a request for one token, since a model can be READY and yet unable to generate.

        Raises Failed on a timeout, or if the answer is an error. While waiting, it records Triton's descendants and, in
        leader mode, confines mpirun's listening sockets to loopback.
        """
        timeout_s = self._plan.launch.stall_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                while (response := await asyncio.to_thread(self._request_one_token)) is None:
                    triton.remember_descendants()
                    if self._is_leader_mode:
                        confine_to_loopback(triton.process.pid)  # this process is mpirun
                    await asyncio.sleep(_READY_POLL_S)
        except TimeoutError:
            raise triton.failure(f"gave no answer within launch.stall_timeout_s={timeout_s:g}.") from None
        triton.remember_descendants()

        # Very tight limits refuse even this prompt, which also shows that the request reached the relay.
        has_reached_relay = "text_output" in response or CONTEXT_OVERFLOW_PHRASE in response
        if not has_reached_relay:
            raise triton.failure(
                f"started, but cannot answer: {response[:_MAX_QUOTED_CHARS]}\n"
                "Its Python backend may need numpy 1. `pipeline install-triton` makes a copy that has it."
            )

    def _request_one_token(self) -> str | None:
        """Returns the body of Triton's response to a minimal request, or None if Triton is not listening yet."""
        host = _LOOPBACK_FOR_WILDCARD.get(self._ports.host, self._ports.host)
        body = json.dumps({"text_input": "a", "max_tokens": 1})
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        connection = http.client.HTTPConnection(host, self._ports.numbers["port"], self._plan.launch.stall_timeout_s)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("POST", f"/v2/models/{TEXT_MODEL}/generate", body, headers)
            response = connection.getresponse()
            if response.status != TRITON_UNAVAILABLE:
                return response.read().decode(errors="replace")
        return None

    def _describe_addresses(self) -> dict[str, str]:
        """Returns the addresses under `url`, `grpc` and, if enabled, `metrics`, and the models' names under `model`."""
        addresses = {name: format_address(self._ports.host, port) for name, port in self._ports.numbers.items()}
        where = {"url": f"http://{addresses['port']}", "grpc": addresses["grpc_port"]}
        if "metrics_port" in addresses:
            where["metrics"] = f"http://{addresses['metrics_port']}"
        where["model"] = f"{TEXT_MODEL} (generate and streams), {UNARY_MODEL} (infer)"
        return where
