"""What an operator sees: Prometheus metrics, and an access log. Neither holds any of a client's text."""

import json
import logging
import re
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import Response
from starlette.types import Scope

from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.openai.errors import ErrorInfo
from pipeline.serve.openai.formatting import TokenUsage
from pipeline.spec.work import GenerateOutput
from pipeline.text import MIB

STATS_SCOPE_KEY = "request_stats"
_ACCESS_LOG_FILE = "access.log"
_MAX_LOG_BYTES = 64 * MIB
_NUM_OLD_LOGS = 3
_VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_LOGGABLE_PARAM = re.compile(r"[A-Za-z0-9_.\[\]]{1,64}")  # the name of an unknown field is the client's own text
_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10)
_log = logging.getLogger(__name__)


@dataclass
class RequestStats:
    """The facts about one HTTP request that the metrics and the access log need, filled in as it is handled."""

    request_id: str
    client: str | None
    method: str
    route: str  # one of our routes or "other", never the client's own text
    started_at: float = field(default_factory=time.perf_counter)
    status: int | None = None  # None if the client left before the response began
    error: str | None = None  # the error's code, since its message may quote the request
    param: str | None = None  # the field at fault
    abandoned: bool = False  # the client left, or was cut off, before the answer ended
    ttft_s: float | None = None  # the time to the first token, which only a stream has
    usage: TokenUsage | None = None  # set once the engine has admitted the request

    def elapsed_s(self) -> float:
        return time.perf_counter() - self.started_at


def request_stats(scope: Scope) -> RequestStats:
    """Returns the stats of the request that an ASGI scope belongs to."""
    stats: RequestStats = scope[STATS_SCOPE_KEY]
    return stats


def error_response(scope: Scope, error: ErrorInfo) -> Response:
    """Returns the response for an error, and notes the error in the request's stats."""
    stats = request_stats(scope)
    stats.error = error.code
    stats.param = error.param
    return error.to_response()


def choose_request_id(header: str | None) -> str:
    """Returns the `X-Request-Id` that was sent, so that a proxy's log can be joined with ours.

    Returns a new id if the header is missing or malformed.
    """
    if header and _VALID_REQUEST_ID.fullmatch(header):
        return header
    return f"req_{secrets.token_hex(12)}"


class ServerMetrics:
    """The Prometheus metrics that /metrics reports."""

    def __init__(self, engine: AsyncEngine) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)

        self.requests = Counter("pipeline_requests", "Responses begun", ["path", "status"], registry=registry)
        self.abandoned = Counter("pipeline_abandoned_requests", "Clients that left or were cut off", registry=registry)
        self.prompt_tokens = Counter("pipeline_prompt_tokens", "Prompt tokens admitted", registry=registry)
        self.output_tokens = Counter("pipeline_output_tokens", "Generated tokens sent to clients", registry=registry)
        self.cached_tokens = Counter("pipeline_cached_tokens", "Prompt tokens found in the KV cache", registry=registry)
        self.guessed_tokens = Counter("pipeline_guessed_tokens", "Tokens that speculation proposed", registry=registry)
        self.accepted_tokens = Counter("pipeline_accepted_tokens", "Proposed tokens that were kept", registry=registry)
        self.preemptions = Counter("pipeline_preemptions", "Sequences paused by a full KV cache", registry=registry)

        self.ttft = Histogram(
            "pipeline_time_to_first_token_seconds",
            "Time to the first token of streamed requests",
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.duration = Histogram(
            "pipeline_request_duration_seconds",
            "Duration of finished requests",
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.tpot = Histogram(
            "pipeline_request_time_per_output_token_seconds",
            "Mean time between the tokens of each finished sequence",
            buckets=_TOKEN_BUCKETS_S,
            registry=registry,
        )
        self.queue_time = Histogram(
            "pipeline_request_queue_time_seconds",
            "Time that each finished sequence waited for its first prefill",
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )

        gauges = (
            ("pipeline_replicas", "Replicas that are alive", engine.count_replicas),
            ("pipeline_running_sequences", "Sequences being prefilled or decoded", engine.count_running),
            ("pipeline_waiting_sequences", "Sequences waiting for the batch or for KV blocks", engine.count_waiting),
        )
        for name, description, read_value in gauges:
            Gauge(name, description, registry=registry).set_function(read_value)
        if engine.kv_cache_usage:
            usage = Gauge("pipeline_kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1", registry=registry)
            usage.set_function(engine.kv_cache_usage)

    def record_sequence(self, output: GenerateOutput) -> None:
        """Adds the engine's timings of a finished sequence. One with a single token has no time per token."""
        self.queue_time.observe(output.queue_time_s)
        times = output.step_times
        if len(times) > 1:
            self.tpot.observe((times[-1] - times[0]) / (len(times) - 1))

    def record_finished(self, stats: RequestStats) -> None:
        """Adds a request that has ended, in any way, to the metrics."""
        if stats.abandoned:
            self.abandoned.inc()
        usage = stats.usage
        if usage is None:
            return

        self.output_tokens.inc(usage.output_tokens)
        self.cached_tokens.inc(usage.cached_tokens)
        self.guessed_tokens.inc(usage.guessed_tokens)
        self.accepted_tokens.inc(usage.accepted_tokens)
        self.preemptions.inc(usage.preemptions)
        if not (stats.abandoned or stats.error):
            self.duration.observe(stats.elapsed_s())


class AccessLog:
    """A rotating log with a line of JSON for each request. A full disk loses lines, not requests."""

    def __init__(self, log_dir: Path) -> None:
        self._handler = _QuietFileHandler(
            log_dir / _ACCESS_LOG_FILE, maxBytes=_MAX_LOG_BYTES, backupCount=_NUM_OLD_LOGS
        )

    def write(self, stats: RequestStats) -> None:
        """Appends the line for a request that has ended."""
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": stats.request_id,
            "client": stats.client,
            "method": stats.method,
            "route": stats.route,
            "status": stats.status,
            "error": stats.error,
            "param": stats.param if _LOGGABLE_PARAM.fullmatch(stats.param or "") else None,
            "abandoned": stats.abandoned,
            "duration_ms": round(stats.elapsed_s() * 1000, 1),
            "ttft_ms": None if stats.ttft_s is None else round(stats.ttft_s * 1000, 1),
        }
        if stats.usage:
            line |= vars(stats.usage)
        self._handler.handle(logging.makeLogRecord({"msg": json.dumps(line)}))

    def close(self) -> None:
        with suppress(OSError):  # closing flushes the lines that could not be written
            self._handler.close()


class _QuietFileHandler(RotatingFileHandler):
    """Warns once that it cannot write, where `logging` would print a traceback for every line."""

    _has_warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        """Logs a warning for the first line that cannot be written, and nothing for later ones."""
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s is losing lines: %s. Requests are still answered.", _ACCESS_LOG_FILE, sys.exception())
