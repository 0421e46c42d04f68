"""What an operator sees: Prometheus metrics, and a line for each request. Neither holds a client's text."""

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

from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.openai.formatting import Usage
from pipeline.text import MIB

ACCESS_LOG = "access.log"
_LOG_BYTES, _OLD_LOGS = 64 * MIB, 3
_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_FIELD = re.compile(r"[A-Za-z0-9_.\[\]]{1,64}")  # an unknown field's name is the client's own text
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_log = logging.getLogger(__name__)


def request_id(offered: str | None) -> str:
    """A proxy's or a client's own is kept, so that their logs can be joined with ours."""
    return offered if offered and _REQUEST_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}"


@dataclass
class Exchange:
    """One request and its response, filled in as they go."""

    request_id: str
    client: str | None
    method: str
    route: str  # one of ours or "other", never the client's own words
    started: float = field(default_factory=time.perf_counter)
    status: int | None = None  # None if the client left before a response began
    error: str | None = None  # its code, since a message may quote the request
    param: str | None = None  # the field at fault
    abandoned: bool = False
    first_token_s: float | None = None
    usage: Usage | None = None  # once the engine has taken the request

    def elapsed_s(self) -> float:
        return time.perf_counter() - self.started


class Metrics:
    def __init__(self, service: AsyncEngine) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("pipeline_requests", "Responses begun", ["path", "status"], registry=registry)
        self.abandoned = Counter("pipeline_abandoned_requests", "Clients that left or were cut off", registry=registry)
        self.prompt_tokens = Counter("pipeline_prompt_tokens", "Prompt tokens admitted", registry=registry)
        self.output_tokens = Counter("pipeline_output_tokens", "New tokens answered with", registry=registry)
        self.cached_tokens = Counter("pipeline_cached_tokens", "Prompt tokens found in the KV cache", registry=registry)
        self.guessed_tokens = Counter("pipeline_guessed_tokens", "Tokens that speculation proposed", registry=registry)
        self.accepted_tokens = Counter("pipeline_accepted_tokens", "Guessed tokens that were kept", registry=registry)
        self.preemptions = Counter("pipeline_preemptions", "Sequences paused by a full KV cache", registry=registry)
        self.first_token = Histogram(
            "pipeline_time_to_first_token_seconds", "Of streamed requests", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "pipeline_request_duration_seconds", "Of finished requests", buckets=_SECONDS, registry=registry
        )
        Gauge("pipeline_replicas", "That are alive", registry=registry).set_function(service.replicas)
        running = Gauge("pipeline_running_sequences", "Being prefilled or decoded", registry=registry)
        running.set_function(lambda: service.running)
        waiting = Gauge(
            "pipeline_waiting_sequences", "Waiting for a place in the batch, or for KV blocks", registry=registry
        )
        waiting.set_function(lambda: service.admitted - service.running)

    def count(self, ended: Exchange) -> None:
        self.abandoned.inc(ended.abandoned)
        if usage := ended.usage:
            self.output_tokens.inc(usage.output_tokens)
            self.cached_tokens.inc(usage.cached_tokens)
            self.guessed_tokens.inc(usage.guessed_tokens)
            self.accepted_tokens.inc(usage.accepted_tokens)
            self.preemptions.inc(usage.preemptions)
            if not (ended.abandoned or ended.error):
                self.duration.observe(ended.elapsed_s())


class _LogFile(RotatingFileHandler):
    """Says once that it cannot write, where `logging` would print a traceback for every line."""

    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._has_failed:
            self._has_failed = True
            _log.warning("%s is losing lines: %s. Requests are still answered.", ACCESS_LOG, sys.exception())


class AccessLog:
    """Lines of JSON. A full disk loses lines, not requests."""

    def __init__(self, folder: Path) -> None:
        self._file = _LogFile(folder / ACCESS_LOG, maxBytes=_LOG_BYTES, backupCount=_OLD_LOGS)

    def write(self, ended: Exchange) -> None:
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": ended.request_id,
            "client": ended.client,
            "method": ended.method,
            "route": ended.route,
            "status": ended.status,
            "error": ended.error,
            "param": ended.param if _FIELD.fullmatch(ended.param or "") else None,
            "abandoned": ended.abandoned,
            "duration_ms": round(ended.elapsed_s() * 1000, 1),
            "ttft_ms": ended.first_token_s and round(ended.first_token_s * 1000, 1),
        }
        if usage := ended.usage:
            line |= vars(usage)
        self._file.handle(logging.makeLogRecord({"msg": json.dumps(line)}))

    def close(self) -> None:
        with suppress(OSError):  # it flushes the lines that could not be written
            self._file.close()
