"""Reads and parses request bodies, and chooses the thread that prepares each, so that no client stalls the others."""

import asyncio
import ctypes
import gc
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from pipeline.config.schema import ServeSettings
from pipeline.errors import Refused
from pipeline.serve.openai.errors import API_EXCEPTIONS, ErrorInfo, ModelNotFound
from pipeline.serve.openai.protocol import BodyT, parse_body
from pipeline.text import MIB

T = TypeVar("T")

_SMALL_BODY_BYTES = 4096  # this much text is tokenized in about a millisecond
LARGE_BODY_BYTES = 2**17  # a body of this size or more is prepared in the thread for large bodies
_M_MMAP_THRESHOLD = -3  # mallopt's parameter number, from glibc's malloc.h


def fix_mmap_threshold() -> None:
    """Pins glibc's mmap threshold, so that this process returns large buffers to the system when they are freed.

    By default, after it frees one large block, glibc puts the next in a thread's heap, which seldom shrinks.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, LARGE_BODY_BYTES)


def check_model_name(requested: str | None, settings: ServeSettings) -> None:
    """Raises ModelNotFound if the request names another model. Without `serve.model_name`, any name is accepted."""
    if settings.model_name and requested not in (None, settings.model_name):
        raise ModelNotFound(settings.model_name)


class BodyReader:
    """Runs the first two steps of every POST route, parse and prepare, in the place that suits the body's size.

    - A small, cheap request is prepared on the event loop. Threads would finish a burst of requests all at its end,
      and the engine would be idle until then.
    - A large body waits for the one thread that is kept for large bodies, since parsing it holds the GIL.
    - Any other request is prepared in a worker thread, so that other clients' streams continue.
    """

    def __init__(self, settings: ServeSettings, has_default_schema: bool) -> None:
        self._settings = settings
        self._has_default_schema = has_default_schema  # every request may then have a schema to compile
        self._large_body_thread = ThreadPoolExecutor(1)

    async def parse_and_prepare(
        self, request: Request, body_type: type[BodyT], prepare: Callable[[BodyT], T]
    ) -> T | ErrorInfo:
        """Returns `prepare(body)` for the request's parsed body, or an ErrorInfo if the request is refused.

        That error is returned and not raised, because a traceback would keep everything that was parsed in memory.
        Raises one of the `API_EXCEPTIONS` if the body cannot be read, or is small and cannot be parsed.
        """
        data = await self._read(request)
        body: BodyT | bytes = data
        if len(data) <= _SMALL_BODY_BYTES:
            body = parse_body(data, body_type)
            if body.is_cheap_to_prepare() and not self._has_default_schema:
                return self._prepare(body, body_type, prepare)

        work = partial(self._prepare, body, body_type, prepare)
        if len(data) < LARGE_BODY_BYTES:
            return await asyncio.to_thread(work)
        return await asyncio.get_running_loop().run_in_executor(self._large_body_thread, _call_without_gc, work)

    def close(self) -> None:
        """Cancels the large bodies that are still queued, without waiting for the one in progress."""
        self._large_body_thread.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, body: BodyT | bytes, body_type: type[BodyT], prepare: Callable[[BodyT], T]) -> T | ErrorInfo:
        """Parses the body if it is still bytes, checks its model's name, and returns `prepare(body)` or the error."""
        try:
            if isinstance(body, bytes):
                body = parse_body(body, body_type)
            check_model_name(body.model, self._settings)
            return prepare(body)
        except API_EXCEPTIONS as error:
            return ErrorInfo.from_exception(error)

    async def _read(self, request: Request) -> bytes:
        """Returns the request's body. Raises a 413 if it is too large, a 408 if it stalls, and Refused if cut short."""
        self._check_size(int(request.headers.get("content-length", 0)))
        timeout_s = self._settings.client_timeout_s
        data = bytearray()
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                async for chunk in request.stream():
                    deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
                    data += chunk
                    self._check_size(len(data))
        except ClientDisconnect:
            raise Refused("The body ended early.") from None
        except TimeoutError:
            raise HTTPException(
                408, f"The body stalled for longer than serve.client_timeout_s={timeout_s:g}."
            ) from None
        return bytes(data)

    def _check_size(self, num_bytes: int) -> None:
        """Raises a 413 if a body of this size exceeds `serve.max_body_mib`."""
        max_mib = self._settings.max_body_mib
        if num_bytes > max_mib * MIB:
            raise HTTPException(413, f"The body is larger than serve.max_body_mib={max_mib:g}. Split the request.")


def _call_without_gc(work: Callable[[], T]) -> T:
    """Returns `work()`, with garbage collection off. A million small lists would trigger many full collections."""
    gc.disable()
    try:
        return work()
    finally:
        gc.enable()
