"""Starting another process of this package."""

import os
import sys
import sysconfig
from pathlib import Path


def python_module(module: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """A command and environment that run a module of this very copy of the package."""
    home = Path(__file__).resolve().parents[2]
    installed = home == Path(sysconfig.get_path("purelib")).resolve()
    # -P keeps the working folder, which may hold a pipeline.py of the user's, off the import path.
    paths = [str(home), *filter(None, [os.environ.get("PYTHONPATH")])]
    return (sys.executable, "-P", "-m", module), {} if installed else {"PYTHONPATH": os.pathsep.join(paths)}
