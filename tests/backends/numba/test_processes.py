"""The pool's threads, the cache of compiled code, and damaged engines."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from pipeline.backends.numba.code_cache import writable_folder
from tests.backends.numba.engines import built, logits_from_subprocess
from tests.backends.numba.steps import TOKENS, assert_same_bits, chunked_logits, open_executor, sample_logits
from tests.hosts import wait_for
from tests.problems import only_problem

SHORT_RUN = ["backend=numba", "evaluate=none", "generation.max_new_tokens=4"]


def workers_cpu_ns():
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("kernels-")]
    return sum(time.clock_gettime_ns(time.pthread_getcpuclockid(worker.ident)) for worker in workers)


def workers_are_asleep():
    before = workers_cpu_ns()
    time.sleep(0.1)
    return workers_cpu_ns() == before


def test_idle_workers_use_no_cpu_and_wake_for_the_next_step(llama):
    executor = open_executor(built(llama), threads=3)
    expected = chunked_logits(executor, TOKENS[:200], [200])
    wait_for(workers_are_asleep, seconds=5)

    asleep_ns = workers_cpu_ns()
    assert_same_bits(chunked_logits(executor, TOKENS[:200], [200]), expected)
    wait_for(lambda: workers_cpu_ns() > asleep_ns, seconds=5)
    wait_for(workers_are_asleep, seconds=5)


@pytest.mark.long
def test_a_process_exits_cleanly_while_its_workers_spin(llama):
    plan = built(llama)
    for _ in range(5):
        assert_same_bits(logits_from_subprocess({"llama": plan})["llama"], sample_logits(plan))


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.long
def test_damaged_code_is_compiled_again(llama, tmp_path):
    plan = built(llama, "dtype=int4")
    cache_home = tmp_path / "cache"
    expected = logits_from_subprocess({"llama": plan})["llama"]
    own_folder = writable_folder()
    folder = shutil.copytree(own_folder, cache_home / own_folder.relative_to(own_folder.parents[2]))
    files = [file for file in folder.iterdir() if file.suffix != ".lock"]
    *objects, _ = sorted(files, key=lambda file: file.stat().st_size)  # the IR takes seconds to make again

    for damage in (flip_a_byte, cut_short):
        for file in objects:
            damage(file)
        damaged = [file.read_bytes() for file in objects]
        assert_same_bits(logits_from_subprocess({"llama": plan}, NUMBA_CACHE_DIR=str(cache_home))["llama"], expected)
        assert [file.read_bytes() for file in objects] != damaged


@pytest.mark.parametrize("damage", [cut_short, flip_a_byte, Path.unlink])
@pytest.mark.parametrize("name", ["weights.bin", "weights.json"])
@pytest.mark.sample("bin-cut_short")
def test_a_damaged_engine_is_refused_if_given_and_built_again_if_cached(cli, refused, llama, name, damage):
    first = cli(llama.override, *SHORT_RUN)
    rows = first.rows
    engine = Path(first.result["stages"]["build"]["path"])
    damage(engine / "rank0" / name)

    only_problem(refused(f"engine={engine}", *SHORT_RUN), key="engine")
    again = cli(llama.override, *SHORT_RUN)
    assert again.result["stages"]["build"]["status"] == "done"
    assert again.rows == rows
