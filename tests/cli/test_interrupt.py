"""Ctrl-C while the command is still importing."""

import subprocess
import sys

import pytest

from tests.conftest import command

# The console script, with the signal sent just as one module is looked for.
SCRIPT = """
import contextlib, signal, sys, time

def plainly():
    signal.raise_signal(signal.SIGINT)

class in_a_finalizer:
    def __del__(self):
        plainly()

def in_a_library_that_catches_it():
    with contextlib.suppress(BaseException):
        plainly()

def before_a_slow_clean_up():
    try:
        plainly()
    finally:
        time.sleep(0.7)
        print("cleaned up")

class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            globals()[sys.argv[2]]()

sys.meta_path.insert(0, Finder())
from pipeline.cli.main import main
sys.exit(main(sys.argv[3:]))
"""
PYTHON = (sys.executable, "-c", SCRIPT)


@pytest.mark.parametrize("module", ["pipeline.errors", "argparse", "rich", "numpy", "datetime", "hydra"])
def test_it_gives_one_line_and_exit_130(module):
    done = command(module, "plainly", "plan", code=130, executable=PYTHON)
    assert (done.out, done.err) == ("", "Interrupted\n")


@pytest.mark.parametrize("where", ["in_a_finalizer", "in_a_library_that_catches_it"])
def test_an_interrupt_that_is_dropped_still_ends_the_command(llama, where):
    line = [*PYTHON, "hydra", where, "plan", llama.override, "prompts.file=-"]  # it would wait for its prompts forever
    with subprocess.Popen(line, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        assert driver.wait(60) == 130
        assert driver.stderr.read() == "Interrupted\n"


def test_one_interrupt_does_not_cut_cleaning_up_short():
    done = command("argparse", "before_a_slow_clean_up", "plan", code=130, executable=PYTHON)
    assert (done.out, done.err) == ("cleaned up\n", "Interrupted\n")


def test_an_interrupt_while_python_exits_is_not_repeated():
    script = """
import atexit, signal, time
from pipeline.cli.main import main
atexit.register(lambda: time.sleep(0.7) or print("flushed"))
atexit.register(signal.raise_signal, signal.SIGINT)
main(["--version"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("flushed\n")
