"""The CPU kernels are compiled once, whatever the cache folder allows and however many processes ask."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipeline.backends import get_backend
from pipeline.backends.numba import code_cache, compiler
from pipeline.backends.numba.code_cache import MAX_VERSIONS, cached_code, recall_code, writable_folder
from tests.conftest import command

COMPILING = "compiling the CPU kernels"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(code_cache, "gettempdir", lambda: str(tmp_path))


@pytest.fixture
def unwritable_cache(monkeypatch):
    """No folder can be made under a device, even by root."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.devnull)


@pytest.fixture
def compiler_calls(monkeypatch):
    """The functions that the compiler's child processes would have run."""
    calls = []

    def call(function, report_progress=None):
        calls.append(function.__name__)
        return "ir"

    monkeypatch.setattr(compiler, "call_in_subprocess", call)
    return calls


def fail():
    raise AssertionError("the code was made again")


def test_a_later_command_needs_only_the_marker(compiler_calls):
    statuses = []
    assert not compiler.is_compiled()
    compiler.compile_kernels(statuses.append)
    assert COMPILING in statuses[0]
    assert compiler.is_compiled()

    (writable_folder() / code_cache._file_name("ir")).unlink()
    compiler.compile_kernels(pytest.fail)
    assert compiler_calls == ["_translate", "_make_machine_code"]


def test_another_processor_repeats_only_the_last_step(compiler_calls, monkeypatch):
    compiler.compile_kernels()
    monkeypatch.setenv("NUMBA_CPU_NAME", "another")
    compiler.compile_kernels()
    assert compiler_calls == ["_translate", "_make_machine_code", "_make_machine_code"]


def test_compiling_for_a_probe_is_logged(compiler_calls, caplog):
    with caplog.at_level("INFO"):
        get_backend("numba").runner.prepare_probe()
    assert COMPILING in caplog.text
    assert compiler.is_compiled()


def test_a_second_caller_waits_for_the_first():
    is_making = threading.Event()
    is_waiting = threading.Event()

    def make():
        is_making.set()
        assert is_waiting.wait(60)
        return b"code"

    with ThreadPoolExecutor() as pool:
        first = pool.submit(cached_code, "key", make)
        assert is_making.wait(60)
        assert cached_code("key", fail, lambda holder: is_waiting.set()) == b"code"
    assert first.result() == b"code"


def test_damaged_code_is_made_again():
    cached_code("key", lambda: b"code")
    file = writable_folder() / code_cache._file_name("key")
    file.write_bytes(file.read_bytes()[:-1])
    assert recall_code("key") is None
    assert cached_code("key", lambda: b"again") == recall_code("key") == b"again"


def test_an_unwritable_cache_gives_way_to_a_private_folder(unwritable_cache, tmp_path):
    cached_code("key", lambda: b"code")
    assert cached_code("key", fail) == b"code"
    assert writable_folder().is_relative_to(tmp_path)


def test_no_code_is_read_from_a_temporary_folder_that_others_can_write(unwritable_cache, tmp_path):
    cached_code("key", lambda: b"code")
    (private,) = tmp_path.glob("llm-engine-pipeline-*")
    private.chmod(0o777)
    assert writable_folder() is None
    assert cached_code("key", lambda: b"own") == b"own"


def test_the_versions_that_were_used_last_are_kept(monkeypatch):
    def use_version(number):
        monkeypatch.setattr(code_cache, "_source_digest", lambda: str(number))
        cached_code("key", lambda: b"code")
        return writable_folder()

    for number in range(MAX_VERSIONS):
        os.utime(use_version(number), (number, number))
    use_version(0)
    kept = {int(folder.name) for folder in use_version(MAX_VERSIONS).parent.iterdir()}
    assert kept == set(range(MAX_VERSIONS + 1)) - {1}


@pytest.mark.long
def test_the_command_compiles_once_and_says_so(llama, unwritable_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    words = ["run", llama.override, "generation.max_new_tokens=2"]
    first = command(*words)
    assert (first.out + first.err).count(COMPILING) == 1
    assert COMPILING not in Path("outputs/latest/logs/rank0.log").read_text()
    second = command(*words)
    assert COMPILING not in second.out + second.err
