"""The folders of runs and sweeps, and the files in them. A run's request is enough to repeat or continue it."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import msgspec

from pipeline.errors import Refused
from pipeline.spec.plan import PLAN_VERSION, Plan
from pipeline.spec.record import RECORD_VERSION, Completion, JobRecord, RunRequest, RunResult
from pipeline.spec.work import Prompt, PromptInput, PromptRow
from pipeline.store.cache import register_record
from pipeline.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    TEMP_FILE_GLOB,
    open_atomically,
    read_versioned,
    to_json,
    write_atomically,
)
from pipeline.store.locks import hold_lock
from pipeline.store.runs import StoredRun
from pipeline.store.sweeps import SWEEP_VERSION as SWEEP_VERSION
from pipeline.store.sweeps import SweepPoint as SweepPoint
from pipeline.store.sweeps import SweepRecord as SweepRecord
from pipeline.store.sweeps import is_sweep as is_sweep
from pipeline.store.sweeps import point_folder as point_folder
from pipeline.store.sweeps import read_sweep as read_sweep
from pipeline.store.sweeps import write_sweep as write_sweep
from pipeline.text import timestamped_name

FINISHED = "generations.jsonl"
PARTIAL = "generations.partial.jsonl"
_SCRATCH = ".logits-"
REQUEST = "request.json"
PROMPTS = "prompts.jsonl"
SIDE_BY_SIDE = "side_by_side"  # an empty file, in the folder of a point that shared its cores with another


class GenerationsWriter:
    """A context manager that takes up the rows of earlier attempts, and puts all in input order at the end."""

    def __init__(self, folder: Path, prompts: Sequence[Prompt]) -> None:
        self._finished, self._partial, self._prompts = folder / FINISHED, folder / PARTIAL, prompts
        self._offsets: dict[int, int] = {}

    def __enter__(self) -> Self:
        with suppress(FileNotFoundError):
            self._finished.replace(self._partial)
        self._partial.touch(PRIVATE_FILE)
        with self._partial.open("r+b") as file:
            end = 0
            for line in file:
                if not line.endswith(b"\n"):  # the writer was killed, or the disk was full
                    file.truncate(end)
                    break
                self._take_up(line, end)
                end += len(line)
        self._file = self._partial.open("ab")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if error_type is None:
            with self._partial.open("rb") as rows, open_atomically(self._finished) as ordered:
                for index in sorted(self._offsets):
                    rows.seek(self._offsets[index])
                    ordered.write(rows.readline())
            self._partial.unlink()

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def append(self, row: Completion) -> None:
        self._offsets[row.index] = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()

    def _take_up(self, line: bytes, offset: int) -> None:
        """A row that is damaged, or answers another prompt, is generated again."""
        with suppress(msgspec.DecodeError, UnicodeError):
            row = msgspec.json.decode(line, type=Completion)
            if 0 <= row.index < len(self._prompts) and row.prompt_token_ids == self._prompts[row.index].token_ids:
                self._offsets[row.index] = offset


class RunBusy(Refused):
    """A run's folder belongs to a live process or job, and must be left as it is."""


def create_record_folder(output_dir: Path, kind: str, place: Path | None = None) -> Path:
    """A folder at a `place` of the user's choice is linked to from the usual one, where listings look."""
    usual = output_dir / kind / timestamped_name()
    if (folder := place or usual).is_file() or any(folder.glob("*")):
        raise Refused(
            f"{folder} is not an empty folder, and a record never overwrites anything. Name a new one in "
            f"hydra.{kind.removesuffix('s')}.dir, perhaps with ${{now:%Y-%m-%d_%H-%M-%S}} in it, or resume that one."
        )
    holds_the_cache = output_dir.is_relative_to(folder)
    folder.mkdir(0o777 if holds_the_cache else PRIVATE_FOLDER, parents=True, exist_ok=True)
    if folder.parent != usual.parent and not holds_the_cache:
        with suppress(OSError):
            usual.parent.mkdir(parents=True, exist_ok=True)
            usual.symlink_to(folder)
    return folder


def mark_latest(output_dir: Path, folder: Path) -> None:
    aside, latest = output_dir / f".latest-{timestamped_name()}", output_dir / "latest"
    if (latest.exists() and not latest.is_symlink()) or output_dir.is_relative_to(folder):  # the user's own
        return
    try:
        with suppress(OSError):  # some file systems have no links; the run's path is printed anyway
            aside.symlink_to(folder.relative_to(output_dir) if folder.is_relative_to(output_dir) else folder)
            aside.replace(latest)
    finally:
        aside.unlink(missing_ok=True)


def plan_json(plan: Plan) -> bytes:
    fields = msgspec.structs.asdict(plan)
    del fields["prompts"], fields["tokenizer_files"]
    return to_json({"world_size": plan.world_size} | fields)


@dataclass(frozen=True)
class RunFolder(StoredRun):
    """The folder of a run that is being carried out. It adds writing to what a StoredRun reads."""

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def rank_logs(self, plan: Plan, replica: int) -> Path:
        return self.logs / f"replica{replica}" if plan.replicas > 1 else self.logs

    @property
    def job_script(self) -> Path:
        return self.path / "job.sbatch"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """One process at a time works in a run's folder."""

        def refuse(holder: str) -> None:
            raise RunBusy(f"{self.path} is still running, in {holder}. Let it finish, or stop it first.")

        self.logs.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with hold_lock(self.logs / ".lock", refuse):
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.path, prefix=_SCRATCH) as name:
            yield Path(name)

    def start(self, plan: Plan, config_yaml: str) -> None:
        """Of an earlier attempt, the generations and the logs stay."""
        self.logs.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        for leftover in [*self.path.glob(TEMP_FILE_GLOB), self.result_file]:
            leftover.unlink(missing_ok=True)
        for scratch in self.path.glob(
            f"{_SCRATCH}{'[a-z0-9_]' * 8}/"
        ):  # as `scratch` names them, and no folder of the user's
            shutil.rmtree(scratch, ignore_errors=True)
        write_atomically(self.path / "config.yaml", config_yaml.encode())
        write_atomically(self.path / "plan.json", plan_json(plan))
        register_record(plan, self.path)

    def check_resumable(self, plan: Plan) -> None:
        """Refuses to put the rows of two different engines in one file."""
        if not any((self.path / name).exists() for name in (PARTIAL, FINISHED)):
            return
        before = _decisive(read_versioned(self.path / "plan.json", Plan, PLAN_VERSION))
        if changed := [name for name, value in _decisive(plan).items() if value != before[name]]:
            raise Refused(
                f"{self.path} cannot be continued: the {' and the '.join(changed)} changed since its first rows "
                f"were generated. Try `pipeline replay {self.path}`, which starts afresh."
            )

    def read_plan(self) -> Plan:
        return msgspec.json.decode((self.path / "plan.json").read_bytes(), type=Plan)

    def write_result(self, result: RunResult) -> None:
        write_atomically(self.result_file, to_json(result))

    def write_job_id(self, job_id: str) -> None:
        write_atomically(self.path / "job.json", to_json(JobRecord(RECORD_VERSION, job_id)))

    def job_id(self) -> str | None:
        return self.read_job_id()


def _decisive(plan: Plan) -> dict[str, object]:
    """What decides the tokens. The layout, the limits and the hosts do not."""
    engine = plan.engine
    return {
        "model": (engine.model, engine.checkpoint.weights, engine.checkpoint.adapter),
        "tokenizer": (engine.tokenizer, engine.end_token_ids),
        "dtype": (engine.checkpoint.dtype, engine.quantization, engine.kv_cache),
        "backend": engine.backend,
        "generation settings": plan.generation,
    }


def write_request(folder: Path, request: RunRequest, prompts: Iterable[PromptInput]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / PROMPTS, msgspec.json.Encoder().encode_lines(map(PromptRow.of, prompts)))
    write_atomically(folder / REQUEST, to_json(request))


def read_request(folder: Path) -> RunRequest:
    return StoredRun(folder).read_request()
