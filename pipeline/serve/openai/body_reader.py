"""Large bodies take turns, and are kept from holding the interpreter's lock, for which every other client waits."""

import asyncio
import ctypes
import gc
import os
import platform
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec

from pipeline.models import tokenizer
from pipeline.system.processes import SubprocessCall

T = TypeVar("T")
LARGE_BYTES = 2**17
_M_MMAP_THRESHOLD = -3


def give_back_large_buffers() -> None:
    """Once glibc has freed a large block, it puts the next in a thread's heap, which seldom shrinks. This stops it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)


class LargeBodies:
    def __init__(self, tokenizer_files: Mapping[str, bytes], logs: Path) -> None:
        self._files, self._log, self._turns = dict(tokenizer_files), logs / "tokenizer.log", ThreadPoolExecutor(1)

    async def in_turn(self, work: Callable[[], T]) -> T:
        def uncollected() -> T:
            """A million small lists would set off one full collection after another, and none of them is garbage."""
            gc.disable()
            try:
                return work()
            finally:
                gc.enable()

        return await asyncio.get_running_loop().run_in_executor(self._turns, uncollected)

    def tokenized(self, text: str, add_special_tokens: bool) -> msgspec.Raw:
        """In a process of its own: it takes 400 times the text's size, and freeing that would stop this one."""
        with SubprocessCall(
            f"{__name__}:_tokenize", (self._files, text, add_special_tokens), "The tokenizer", self._log, {}
        ) as call:
            return msgspec.Raw(call.recv())

    def close(self) -> None:
        self._turns.shutdown(wait=False, cancel_futures=True)


def tokenized(words: tokenizer.Tokenizer, text: str, add_special_tokens: bool) -> dict[str, object]:
    """The body that /tokenize answers with."""
    tokens = words.encode(text, add_special_tokens=add_special_tokens)
    return {"tokens": tokens, "count": len(tokens)}


def _tokenize(asked: tuple[Mapping[str, bytes], str, bool], _: object) -> bytes:
    os.nice(19)  # the ranks come first
    files, text, add_special_tokens = asked
    return msgspec.json.encode(tokenized(tokenizer.from_files(files), text, add_special_tokens))
