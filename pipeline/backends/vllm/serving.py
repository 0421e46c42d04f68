"""Runs vLLM for `pipeline serve`, where clients connect to vLLM itself."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from pipeline.backends.exporter import ServerAddress
from pipeline.backends.vllm import deployment, server
from pipeline.config import Config
from pipeline.errors import Failed
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.spec.plan import Plan


class VllmProcess:
    """A `vllm serve` with the guard. `ServerProcess` in exporter.py describes the methods."""

    def __init__(self, plan: Plan, config: Config, address: ServerAddress, api_key: str | None, log: Path) -> None:
        self._port = address.port
        self._scratch = TemporaryDirectory(prefix="vllm-")
        scratch = Path(self._scratch.name)
        guard_dir = scratch / "guard"  # not the scratch folder itself, which may hold a model's own code
        deployment.write_guard(plan, config, guard_dir)

        flags = deployment.serving_flags(plan, config) | {"host": address.host, "port": address.port}
        flags["middleware"] = deployment.middleware_classes(plan)
        python_path = os.pathsep.join(filter(None, [str(guard_dir), os.environ.get("PYTHONPATH")]))
        env = deployment.guard_env(plan) | {"PYTHONPATH": python_path, API_KEY_VARIABLE: api_key or ""}

        self.model_name = deployment.served_name(plan, config)
        self.uses_tls = deployment.uses_tls(flags)
        self._child = server.start_server(plan, flags, env, scratch, log)

    def is_ready(self) -> bool:
        """Returns whether vLLM listens on its port, which it does once the engine has loaded."""
        is_listening = any(map(self._listens_on_port, server.server_processes(self._child)))
        server.confine_ranks_to_loopback(self._child, except_port=self._port)
        return is_listening

    def _listens_on_port(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            listeners = [each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
            return any(listener.laddr[1] == self._port for listener in listeners)
        return False

    def has_ended(self) -> bool:
        return self._child.process.poll() is not None

    def exit_failure(self) -> Failed:
        return server.exit_failure(self._child)

    def begin_drain(self) -> None:
        self._child.process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        server.stop_server(self._child)
        self._scratch.cleanup()
