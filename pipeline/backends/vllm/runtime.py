"""One process beside `vllm serve`, which starts the ranks and batches the requests itself."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory

from pipeline.backends.external import EngineEvent, ExternalRuntime, request_failure
from pipeline.backends.published import load_published_tokenizer
from pipeline.backends.vllm import completions, server
from pipeline.backends.vllm.arguments import STRUCTURED_OUTPUT_FLAGS, Flags, engine_flags
from pipeline.backends.vllm.options import LIBRARY
from pipeline.backends.vllm.rendezvous import meet_other_nodes, uses_network
from pipeline.client import OpenAIClient, RequestRejected
from pipeline.errors import Failed
from pipeline.runtime.stop_checker import StopChecker
from pipeline.runtime.world import World
from pipeline.spec.plan import Plan
from pipeline.spec.work import GenerateRequest, Generation, ScoreRequest
from pipeline.system.gpus import survey_gpus
from pipeline.system.host import peak_rss_bytes
from pipeline.system.network import free_ports

_HOST = "127.0.0.1"
_SERVER_POLL_S = 0.1
_OUTPUT_POLL_S = 0.002  # new requests are taken between steps, so this is the longest that one waits for its turn
_NO_TIMEOUT_S = 1e6  # a request may wait long in vLLM's queue. A stall is judged by the outputs of all requests
# A chunk costs vLLM and us about 50 µs. Some are still needed, so that a request can be ended early.
_UNTIMED_CHUNK_TOKENS = 32
_LOG_FLUSH_S = 0.5  # how long a dying server gets to log why
_KV_CAPACITY = re.compile(r'^vllm:cache_config_info\{.*\bkv_cache_size_tokens="(\d+)"', re.MULTILINE)


class VllmRuntime(ExternalRuntime):
    """Starts the server on loopback, and is its client. A thread for each request puts its outputs in one queue."""

    library = LIBRARY

    def __init__(self, plan: Plan, log: Path, world: World) -> None:
        """Starts this host's node of the server, which writes to `log`. `warm_up` waits until node 0 answers."""
        self._plan = plan
        self._world = world
        node = meet_other_nodes(plan, world)
        self._scratch = TemporaryDirectory(prefix="vllm-")
        (port,) = free_ports(_HOST, 1)
        api_key = secrets.token_hex(16)  # with it, no other server that took the port is mistaken for this one
        flags = _client_flags(plan) | node.flags
        if world.rank == 0:
            flags |= _api_server_flags(plan, port)
        env = node.env | {"VLLM_API_KEY": api_key}
        self._server = server.start_server(plan, flags, env, Path(self._scratch.name), log)
        self._client = OpenAIClient(f"http://{_HOST}:{port}", _NO_TIMEOUT_S, api_key, use_proxy=False)

        super().__init__(plan.engine, load_published_tokenizer(plan))
        self._max_running = plan.concurrency  # the one server has every replica behind it
        self._events: SimpleQueue[tuple[int, EngineEvent] | Exception] = SimpleQueue()
        self._last_progress_time = time.monotonic()

    def warm_up(self) -> None:
        """Waits until the server answers, and generates two tokens. Raises Failed if the server ends instead."""
        while not self._is_healthy():
            self._watch_server()
            self._confine_ranks()
        self._confine_ranks()

        request = GenerateRequest((0,), Generation(min(2, self._engine.limits.max_seq_len - 1)), reuse_prefix=False)
        try:
            list(completions.generate(self._client, completions.completion_body(request, end_ids=())))
        except Failed as error:
            raise self._server_failure(error) from None

    def _watch_server(self) -> None:
        """Raises Failed if the server has ended, and otherwise sleeps briefly."""
        if self._server.process.poll() is not None:
            raise server.exit_failure(self._server)
        time.sleep(_SERVER_POLL_S)

    def _confine_ranks(self) -> None:
        """Keeps other machines away from vLLM's ranks, unless some of its nodes are on them."""
        if not uses_network(self._plan):
            server.confine_ranks_to_loopback(self._server)

    def _is_healthy(self) -> bool:
        """Returns whether the server says that it is ready."""
        with suppress(Failed):
            self._client.read_text("/health")
            return True
        return False

    def _start_request(
        self, request_id: int, request: GenerateRequest, stop_checker: StopChecker
    ) -> Callable[[], None]:
        """Starts the thread that sends the request and reads its outputs, and returns a function that aborts it."""
        body = completions.completion_body(request, stop_checker.end_ids)
        if not (request.stream or self._plan.checks_speed):
            body["stream_interval"] = _UNTIMED_CHUNK_TOKENS
        return self._read_in_thread(request_id, completions.generate(self._client, body))

    def _start_scoring(self, request_id: int, request: ScoreRequest) -> None:
        """Starts the thread that scores the request, so that vLLM can batch it with others."""

        def scores() -> Generator[EngineEvent, None, None]:
            yield completions.score(self._client, request)

        self._read_in_thread(request_id, scores())

    def _read_in_thread(self, request_id: int, events: Generator[EngineEvent, None, None]) -> Callable[[], None]:
        """Starts a thread that queues a request's events, and returns a function that stops it at the next event."""
        is_aborted = threading.Event()

        def read() -> None:
            try:
                with closing(events):  # vLLM ends a request whose connection closes
                    for event in events:
                        if is_aborted.is_set():
                            return
                        self._events.put((request_id, event))
            except RequestRejected as error:
                self._events.put((request_id, request_failure(self.library, error)))
            except Exception as error:
                self._events.put(error)

        if not self._running:
            self._last_progress_time = time.monotonic()
        threading.Thread(target=read, daemon=True).start()
        return is_aborted.set

    def _wait_for_outputs(self) -> Iterator[tuple[int, EngineEvent]]:
        """Yields the events in the queue, waiting briefly if it is empty. Raises Failed if vLLM has died or stalled."""
        for _ in range(max(1, self._events.qsize())):
            try:
                item = self._events.get(timeout=_OUTPUT_POLL_S)
            except Empty:
                self._check_for_stall()
                return
            if isinstance(item, Exception):
                raise self._server_failure(item)
            self._last_progress_time = time.monotonic()
            yield item

    def _check_for_stall(self) -> None:
        """Raises Failed if no request has had an output for `launch.stall_timeout_s`."""
        timeout_s = self._plan.launch.stall_timeout_s
        if time.monotonic() - self._last_progress_time > timeout_s:
            raise self._server.failure(
                f"stalled: no progress for launch.stall_timeout_s={timeout_s:g}. "
                "Raise it if one step can take that long."
            )

    def _server_failure(self, error: Exception) -> Exception:
        """Returns what to raise for a request that broke off: the cause in vLLM's log, or else the request's error."""
        time.sleep(_LOG_FLUSH_S)
        if server.root_cause(self._server) or self._server.process.poll() is not None:
            return server.exit_failure(self._server)
        return error

    def reported_kv_cache_tokens(self) -> int | None:
        """Returns the tokens that vLLM says a replica's KV cache holds, or None if its metrics do not say."""
        match = _KV_CAPACITY.search(self._client.read_text("/metrics"))
        return int(match[1]) if match else None

    def device_memory(self) -> int | None:
        """Returns the bytes in use on the fullest GPU. On a CPU, returns the peak of vLLM's largest process."""
        if not self._plan.device.is_gpu:
            return max((peak_rss_bytes(process.pid) for process in server.server_processes(self._server)), default=None)
        survey = survey_gpus()
        gpus = list(survey.select(self._plan.launch.devices).values())[: self._plan.launch.ranks_per_host]
        return max((gpu.memory - survey.free_bytes(gpu) for gpu in gpus), default=None)

    def stop(self) -> None:
        """Shuts the server and its ranks down, on every host."""
        self._world.barrier()  # first, or the other hosts would take the end of their nodes for a failure
        self._stop_node()

    def follow(self) -> None:
        """Supervises this host's headless node until rank 0 stops. Raises Failed if the node ends before that."""
        self._world.barrier(self._watch_server)
        self._stop_node()

    def _stop_node(self) -> None:
        server.stop_server(self._server)
        self._scratch.cleanup()


def _client_flags(plan: Plan) -> Flags:
    """Returns the flags that only this client needs, none of which changes an evaluated answer."""
    planned = engine_flags(plan)
    flags: Flags = {"disable-uvicorn-access-log": True}
    if "speculative-config" in planned:
        flags["per-request-spec-decode-metrics"] = "summary"
    if plan.engine.tokenizer and not STRUCTURED_OUTPUT_FLAGS.keys() & planned.keys():
        flags |= STRUCTURED_OUTPUT_FLAGS  # a Python caller may give a schema with any request
    return flags


def _api_server_flags(plan: Plan, port: int) -> Flags:
    """Returns the flags of node 0's API server."""
    flags: Flags = {"host": _HOST, "port": port}
    if plan.replicas > 1:  # vLLM would start a process for each replica, and each would balance only its own requests
        flags["api-server-count"] = 1
    return flags
