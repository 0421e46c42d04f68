"""Ctrl-C while the command is still importing."""

import sys

import pytest

from tests.conftest import command

# The console script, with the signal sent just as one module is looked for.
SCRIPT = """
import signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder())
from pipeline.cli.main import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("module", ["pipeline.errors", "argparse", "rich", "numpy", "datetime", "hydra"])
def test_it_gives_one_line_and_exit_130(module):
    done = command(module, "plan", code=130, executable=(sys.executable, "-c", SCRIPT))
    assert (done.out, done.err) == ("", "Interrupted\n")
