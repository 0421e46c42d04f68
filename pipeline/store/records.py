"""Creates the folders of runs and sweeps, and writes a run's files. `store.runs` reads them."""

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
from pipeline.spec.plan import Plan
from pipeline.spec.record import RECORD_VERSION, Completion, JobRecord, RecordedPrompt, RunRequest, RunResult
from pipeline.spec.work import Prompt
from pipeline.store.cache import register_record
from pipeline.store.files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    TEMP_FILE_GLOB,
    open_atomically,
    to_json,
    write_atomically,
)
from pipeline.store.locks import hold_lock
from pipeline.store.runs import GENERATIONS_FILE, JOB_FILE, PARTIAL_GENERATIONS_FILE, StoredRun
from pipeline.text import timestamped_name

_SCRATCH_PREFIX = ".logits-"
# Matches only the names that TemporaryDirectory makes, so that no folder of the user's is removed.
_SCRATCH_GLOB = f"{_SCRATCH_PREFIX}{'[a-z0-9_]' * 8}/"


class RunBusy(Refused):
    """A run's folder belongs to a live process or job, and must be left as it is."""


def create_record_folder(output_dir: Path, kind: str, place: Path | None = None) -> Path:
    """Creates and returns an empty folder under `output_dir/kind`, or at `place` if the user chose one.

    A folder at `place` gets a link under `output_dir/kind`, where listings look, unless it contains `output_dir`.
    Raises Refused if `place` is a file, or a folder that is not empty.
    """
    default_folder = output_dir / kind / timestamped_name()
    folder = place or default_folder
    if folder.is_file() or any(folder.glob("*")):
        raise Refused(
            f"{folder} is not an empty folder, and a record never overwrites anything. Name a new one in "
            f"hydra.{kind.removesuffix('s')}.dir, perhaps with ${{now:%Y-%m-%d_%H-%M-%S}} in it, or resume that one."
        )

    holds_the_cache = output_dir.is_relative_to(folder)
    mode = 0o777 if holds_the_cache else PRIVATE_FOLDER
    folder.mkdir(mode, parents=True, exist_ok=True)

    if folder.parent != default_folder.parent and not holds_the_cache:
        with suppress(OSError):
            default_folder.parent.mkdir(parents=True, exist_ok=True)
            default_folder.symlink_to(folder)
    return folder


def mark_latest(output_dir: Path, folder: Path) -> None:
    """Points the link `output_dir/latest` at the folder.

    It does nothing if the user has a file or folder of that name, or if the folder contains `output_dir`.
    """
    latest = output_dir / "latest"
    is_users_own = latest.exists() and not latest.is_symlink()
    if is_users_own or output_dir.is_relative_to(folder):
        return

    target = folder.relative_to(output_dir) if folder.is_relative_to(output_dir) else folder
    temp_link = output_dir / f".latest-{timestamped_name()}"
    try:
        with suppress(OSError):  # some file systems have no links; the run's path is printed anyway
            temp_link.symlink_to(target)
            temp_link.replace(latest)
    finally:
        temp_link.unlink(missing_ok=True)


def plan_json(plan: Plan) -> bytes:
    """Returns the content of plan.json: the plan with its world size, and without its prompts and tokenizer files."""
    fields = msgspec.structs.asdict(plan)
    del fields["prompts"]
    del fields["tokenizer_files"]
    return to_json({"world_size": plan.world_size} | fields)


@dataclass(frozen=True)
class RunFolder(StoredRun):
    """The folder of a run that is being carried out. It adds writing to what a StoredRun reads."""

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def job_script(self) -> Path:
        return self.path / "job.sbatch"

    def rank_logs(self, plan: Plan, replica: int) -> Path:
        """Returns the folder for the logs of one replica's ranks."""
        if plan.num_jobs > 1:
            return self.logs / f"replica{replica}"
        return self.logs

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other processes from working in the folder during the block. Raises RunBusy if one already is."""

        def refuse(holder: str) -> None:
            raise RunBusy(f"{self.path} is still running, in {holder}. Let it finish, or stop it first.")

        self.logs.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with hold_lock(self.logs / ".lock", refuse):
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder inside the run's, for the logits that checks compare."""
        with TemporaryDirectory(dir=self.path, prefix=_SCRATCH_PREFIX) as name:
            yield Path(name)

    def start(self, plan: Plan, config_yaml: str) -> None:
        """Writes config.yaml and plan.json, and registers the run in the cache as needing its engines.

        An earlier attempt's result.json and temporary files are removed. Its other files stay.
        """
        self.logs.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        for file in [*self.path.glob(TEMP_FILE_GLOB), self.result_file]:
            file.unlink(missing_ok=True)
        for scratch_dir in self.path.glob(_SCRATCH_GLOB):
            shutil.rmtree(scratch_dir, ignore_errors=True)

        write_atomically(self.config_file, config_yaml.encode())
        write_atomically(self.plan_file, plan_json(plan))
        register_record(plan, self.path)

    def check_resumable(self, plan: Plan) -> None:
        """Raises Refused if the folder has answers, and this plan could generate other tokens than the stored plan."""
        if not self.has_generations():
            return

        before = _what_decides_tokens(StoredRun(self.path).read_plan())
        changed = [name for name, value in _what_decides_tokens(plan).items() if value != before[name]]
        if changed:
            raise Refused(
                f"{self.path} cannot be resumed: the {' and the '.join(changed)} changed since its first rows "
                f"were generated. Try `pipeline replay {self.path}`, which starts afresh."
            )

    def write_request(self, request: RunRequest, prompts: Iterable[Prompt]) -> None:
        """Writes request.json and prompts.jsonl, which are enough to repeat or resume the run."""
        self.path.mkdir(parents=True, exist_ok=True)
        rows = map(_recorded_prompt, prompts)
        write_atomically(self.prompts_file, msgspec.json.Encoder().encode_lines(rows))
        write_atomically(self.request_file, to_json(request))

    def replace_generations(self, rows: Iterable[Completion]) -> None:
        """Writes generations.jsonl again. `rows` may be read from that file, which stays as it was if they raise."""
        with open_atomically(self.generations_file) as file:
            for row in rows:
                file.write(msgspec.json.encode(row) + b"\n")

    def write_result(self, result: RunResult) -> None:
        write_atomically(self.result_file, to_json(result))

    def write_job_id(self, job_id: str) -> None:
        write_atomically(self.path / JOB_FILE, to_json(JobRecord(RECORD_VERSION, job_id)))


def _recorded_prompt(prompt: Prompt) -> RecordedPrompt:
    """Returns a prompt's row of prompts.jsonl."""
    return RecordedPrompt(
        prompt=prompt.content,
        system=prompt.system,
        chat_template_kwargs=prompt.template_args or {},
        id=prompt.label.id,
        expected=prompt.label.expected,
        columns=prompt.label.columns,
    )


def _what_decides_tokens(plan: Plan) -> dict[str, object]:
    """Returns the parts of a plan that decide its tokens, by name. The layout, the limits and the hosts do not."""
    engine = plan.engine
    return {
        "model": (engine.model, engine.checkpoint.weights, engine.checkpoint.adapter),
        "tokenizer": (engine.tokenizer, engine.end_token_ids),
        "dtype": (engine.checkpoint.dtype, engine.quantization, engine.kv_cache),
        "backend": engine.backend,
        "generation settings": plan.generation,
    }


class GenerationsWriter:
    """A context manager that stores a run's answers as they arrive, so that an interrupted run can be resumed.

    It keeps the answers of earlier attempts, and appends new ones to generations.partial.jsonl. If the block ends
    without an error, it writes all of them to generations.jsonl in the order of the prompts.
    """

    def __init__(self, folder: Path, prompts: Sequence[Prompt]) -> None:
        self._finished_path = folder / GENERATIONS_FILE
        self._partial_path = folder / PARTIAL_GENERATIONS_FILE
        self._prompts = prompts
        self._offsets: dict[int, int] = {}  # where each answer begins in the partial file, by its prompt's index

    def __enter__(self) -> Self:
        with suppress(FileNotFoundError):
            self._finished_path.replace(self._partial_path)
        self._partial_path.touch(PRIVATE_FILE)
        self._index_earlier_rows()
        self._file = self._partial_path.open("ab")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if error_type is None:
            self._write_in_order()

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def append(self, row: Completion) -> None:
        """Writes one answer to the partial file, and flushes it."""
        self._offsets[row.index] = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()

    def _index_earlier_rows(self) -> None:
        """Records where each usable row of the partial file begins, and cuts off a last row that is incomplete."""
        with self._partial_path.open("r+b") as file:
            offset = 0
            for line in file:
                if not line.endswith(b"\n"):  # the writer was killed, or the disk was full
                    file.truncate(offset)
                    break
                self._index_row(line, offset)
                offset += len(line)

    def _index_row(self, line: bytes, offset: int) -> None:
        """Records where a row begins. A row that is damaged, or answers another prompt, is left to be regenerated."""
        with suppress(msgspec.DecodeError, UnicodeError):
            row = msgspec.json.decode(line, type=Completion)
            if 0 <= row.index < len(self._prompts) and row.prompt_token_ids == self._prompts[row.index].token_ids:
                self._offsets[row.index] = offset

    def _write_in_order(self) -> None:
        """Replaces the partial file by generations.jsonl."""
        with self._partial_path.open("rb") as partial, open_atomically(self._finished_path) as finished:
            for index in sorted(self._offsets):
                partial.seek(self._offsets[index])
                finished.write(partial.readline())
        self._partial_path.unlink()
