"""A thread that builds the next engines while the GPU is busy with something that is not timed."""

import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_SPARE_GB = 16  # a case may build an engine with other limits, and its plan asks for room to copy the weights


class Build(NamedTuple):
    """An engine to build: its name, the disk space that it takes, and the function that builds it."""

    name: str
    disk_gb: float
    make: Callable[[], object]


class Builds:
    """Runs builds in order, one at a time, in a thread. One that nothing waits for starts only if the disk has room."""

    def __init__(self, builds: list[Build], folder: Path) -> None:
        self._builds, self._folder = builds, folder
        self._done: dict[str, Future[object]] = {build.name: Future() for build in builds}
        self._needed = 0  # how many of the first builds are waited for
        self._paused = self._building = self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def wait_for(self, name: str) -> object:
        """Waits for the build of this name. Returns what its `make` returned, or raises its error."""
        with self._changed:
            self._needed = max(self._needed, list(self._done).index(name) + 1)
            self._changed.notify_all()
        return self._done[name].result()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets the current build finish, and starts no other within the block."""
        with self._changed:
            self._paused = True
            self._changed.wait_for(lambda: not self._building)
        try:
            yield
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()

    def close(self) -> None:
        """Waits for the current build to finish, and starts no other."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _may_start(self, index: int) -> bool:
        """Returns whether builds are not paused, and this one either has room on the disk or is waited for."""
        has_room = shutil.disk_usage(self._folder).free / 1e9 > self._builds[index].disk_gb + _SPARE_GB
        return not self._paused and (has_room or index < self._needed)

    def _work(self) -> None:
        """Runs each build when it may start, and keeps its result or its error for `wait_for`."""
        for index, build in enumerate(self._builds):
            with self._changed:
                while not (self._closed or self._may_start(index)):
                    self._changed.wait(timeout=0.5)  # nobody says when files are deleted
                if self._closed:
                    return
                self._building = True
            try:
                self._done[build.name].set_result(build.make())
            except Exception as error:
                self._done[build.name].set_exception(error)
            with self._changed:
                self._building = False
                self._changed.notify_all()
