"""`pipeline inspect`: what an engine or checkpoint was made from, whether it is ours or another tool's."""

import sys

from pipeline.backends import read_foreign
from pipeline.cli.plan_view import show_artifact
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused
from pipeline.planning.given_engine import not_an_artifact
from pipeline.store.files import absolute, to_json
from pipeline.store.manifests import MANIFEST, Damaged, verify


def inspect(folder: str, *, as_json: bool) -> None:
    path = absolute(folder)
    # A config.json from a bug report may come alone, and under any name.
    home, file = (path.parent, path.name) if path.is_file() else (path, "config.json")
    if not path.exists():
        raise Refused(f"{folder} does not exist. Give the folder of an engine or checkpoint.")
    if not (path / MANIFEST).exists():
        if not (artifact := read_foreign(home, file)):
            raise Refused(f"{folder} {not_an_artifact(path)}")
        if as_json:
            sys.stdout.buffer.write(to_json(artifact.facts()))
        else:
            Terminal().section(artifact.section())
        return
    try:
        manifest = verify(path)
        if as_json:
            sys.stdout.buffer.write(to_json(manifest))
        else:
            show_artifact(Terminal(), manifest, path)
    except Damaged as error:
        raise Refused(
            f"{folder} is not a whole engine or checkpoint: {error}. Check the path, or build it again."
        ) from None
