"""Artifacts stored by what they were made from: lock, build aside, rename."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.spec.artifacts import Manifest, Source
from pipeline.spec.plan import Plan
from pipeline.store.digests import digest_of
from pipeline.store.locks import lease_file, locked
from pipeline.store.manifests import Damaged, read_manifest, seal, verify
from pipeline.text import MIB

_FULL = MIB // 4  # bytes free


@dataclass(frozen=True)
class Entry:
    """The place in the cache of the artifact that `inputs` describe."""

    cache_dir: Path
    kind: str
    inputs: Any

    @property
    def key(self) -> str:
        return digest_of(self.inputs)

    @property
    def path(self) -> Path:
        return self.cache_dir / f"{self.kind}s" / self.key

    def damage(self) -> str | None:
        """Why the folder cannot be used, or None if it is whole."""
        try:
            return None if verify(self.path).key == self.key else "it holds another artifact"
        except Damaged as error:
            return str(error)

    def siblings(self) -> Iterator[Manifest]:
        for folder in self.path.parent.glob("*"):
            with suppress(Damaged):
                yield read_manifest(folder)

    def ensure(self, make: Callable[[Path], None], source: Source, on_wait: Callable[[str], None]) -> bool:
        """Have `make` fill a folder unless the artifact is there already. Returns whether it was made."""

        def waiting(holder: str) -> None:
            on_wait(f"waiting for {holder}, which is making {self.kind} {self.key}")

        name = f"{self.kind}-{self.key}"
        with locked(self.cache_dir / "locks" / name, waiting):
            if self.damage() is None:
                return False
            workshop = self.cache_dir / "tmp" / name
            shutil.rmtree(workshop, ignore_errors=True)
            # A new name each time: a tool that a killed run started may still be writing to the last one.
            aside = workshop / secrets.token_hex(4)
            try:
                aside.mkdir(parents=True)
                make(aside)
                seal(aside, self.kind, self.inputs, source)
                with suppress(FileNotFoundError):
                    self.path.rename(workshop / "damaged")
                self.path.parent.mkdir(exist_ok=True)
                aside.rename(self.path)
            except Exception as error:
                # Libraries report a full disk in many ways, and few of them say so.
                if shutil.disk_usage(self.cache_dir).free < _FULL:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.cache_dir)) from error
                raise
            finally:
                shutil.rmtree(workshop, ignore_errors=True)
            return True


def leftovers(cache_dir: Path) -> list[Path]:
    """Unfinished artifacts, whether or not their makers are alive."""
    return sorted((cache_dir / "tmp").glob("*"))


def clear_leftovers(cache_dir: Path) -> None:
    """Removes what killed processes left unfinished. A live maker holds its lock."""

    def in_use(holder: str) -> None:
        raise BlockingIOError(holder)

    for workshop in leftovers(cache_dir):
        with suppress(OSError), locked(cache_dir / "locks" / workshop.name, in_use):
            shutil.rmtree(workshop)


def artifacts_of(plan: Plan) -> list[Path]:
    """The folders of a cache that the Plan reads or will make."""
    if plan.settings["engine"]:
        given = Path(plan.settings["engine"]).resolve()
        return [given] if lease_file(given).parent.is_dir() else []
    kinds = {"checkpoint": plan.engine.checkpoint, "engine": plan.engine}
    return [Entry(Path(plan.cache_dir), kind, spec).path for kind, spec in kinds.items()]
