"""Finding a model by its path or hub id. Hub files are fetched one at a time, and only when they are needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from pipeline.errors import Problem, Refused
from pipeline.models.folder import Folder, Unavailable, local_folder
from pipeline.models.tensors import Shape
from pipeline.store import memo
from pipeline.store.files import absolute
from pipeline.text import first_line

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+(?:/[\w.-]+)?)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")  # Xet's errors have no errno
_TIMEOUT_S = 10
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class HubFolder(Folder):
    """One commit of a repository on the hub. Its `path` is the snapshot in Hugging Face's cache."""

    key: str = "model.source"  # the setting that named the repository

    def fetch(self, file: str) -> Path:
        """Returns the file's path, after downloading the file if need be. Raises Unavailable if the download fails."""
        if not self.is_local(file):
            from huggingface_hub import hf_hub_download

            with _explaining_hub_errors(self.key, self.name, self.commit, file):
                hf_hub_download(self.name, file, revision=self.commit)
        return super().fetch(file)

    def tensor_types(self, file: str) -> dict[str, tuple[str, Shape]]:
        """Returns each tensor's type and shape. Of a file that is not here, only the header is requested."""
        if self.is_local(file):
            return super().tensor_types(file)
        from huggingface_hub import HfApi

        with _explaining_hub_errors(self.key, self.name, self.commit, file):
            header = HfApi().parse_safetensors_file_metadata(self.name, file, revision=self.commit)
        return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in header.tensors.items()}


def open_folder(name: str, revision: str | None = None, key: str = "model.source") -> Folder:
    """Returns the local folder with this path or this config.json, or else the hub's repository with this id.

    Raises Refused, about the setting `key`, if `name` is neither. Raises Unavailable if the hub cannot list the files.
    """
    path = absolute(name)
    if path.is_dir():
        return local_folder(path)
    if path.name == "config.json" and path.is_file():
        return local_folder(path.parent)
    if path.exists():
        cause = "is a GGUF file, which is not supported" if path.suffix == ".gguf" else "is a file"
        advice = "Give the folder that holds config.json and the weights"
        raise Refused(Problem(cause, advice=advice, key=key, value=name))
    if page := _HUB_PAGE.match(name):
        raise Refused(Problem("is the address of a page, not an id", [{key: page[1]}], key=key, value=name))
    if not _HUB_ID.fullmatch(name):
        cause = f"is not a folder ({path}), nor a hub id like org/name"
        advice = "Check the path or the id. An id has no -- or .., and does not end in - or . or .git"
        raise Refused(Problem(cause, advice=advice, key=key, value=name))
    return _open_repository(name, revision, key)


def _open_repository(repo: str, revision: str | None, key: str) -> HubFolder:
    """Returns a repository at a revision, and records its commit and its list of files on disk.

    With no revision, a downloaded model stays at its commit and needs no network. If the hub cannot list the files, a
    downloaded snapshot is used. Raises Unavailable if there is none.
    """
    # The cache is read by hand: importing the client's try_to_load_from_cache costs every plan 0.35 s, and that
    # function lists no files.
    repo_cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref_file = repo_cache / "refs" / (revision or "main")
    is_pinned = bool(revision and _COMMIT.fullmatch(revision))

    def folder_at(commit: str, files: list[str]) -> HubFolder:
        return HubFolder(repo, repo_cache / "snapshots" / commit, frozenset(files), commit, key)

    known_commit = None
    if is_pinned:
        known_commit = revision
    elif ref_file.is_file():
        known_commit = ref_file.read_text().strip()
    known_files = memo.recall("listings", (repo, known_commit), list[str])
    must_ask_hub = bool(revision) and not is_pinned  # a branch or a tag may have moved
    if known_commit and known_files and not must_ask_hub:
        return folder_at(known_commit, known_files)

    try:
        commit, files = _list_repository(repo, revision or known_commit, key)
    except Unavailable:
        snapshot = repo_cache / "snapshots" / (known_commit or "")
        if not known_commit or not snapshot.is_dir():
            raise
        return folder_at(known_commit, known_files or [entry.name for entry in snapshot.iterdir()])

    memo.remember("listings", (repo, commit), files)
    if not is_pinned:
        with suppress(OSError):  # the hub's own client keeps this file in the same way
            ref_file.parent.mkdir(parents=True, exist_ok=True)
            ref_file.write_text(commit)
    return folder_at(commit, files)


def _list_repository(repo: str, revision: str | None, key: str) -> tuple[str, list[str]]:
    """Returns the commit that a revision stands for on the hub, and the names of that commit's files."""
    from huggingface_hub import HfApi

    with _explaining_hub_errors(key, repo, revision):
        info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_S)
    return str(info.sha), [sibling.rfilename for sibling in info.siblings or ()]


@contextmanager
def _explaining_hub_errors(key: str, repo: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    """Turns any error of the hub's client into Unavailable, with a problem that gives the cause and what to do."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        yield
    except Exception as raised:  # the client's network errors have no common base across its versions
        error: BaseException = raised
        if isinstance(raised, LocalEntryNotFoundError) and raised.__cause__:
            error = raised.__cause__
        wanted = f"{file} of {repo}" if file else repo
        problem = _rejection_problem(error, key, repo, revision, wanted) or _transfer_problem(error, key, wanted)
        raise Unavailable(problem._replace(key=key, value=repo)) from None


def _rejection_problem(error: BaseException, key: str, repo: str, revision: str | None, wanted: str) -> Problem | None:
    """Returns the problem if the hub or its client rejected the request, or None for any other error."""
    from huggingface_hub import errors

    status = _http_status(error)
    if isinstance(error, errors.GatedRepoError):
        advice = f"Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}"
        return Problem("is gated", advice=advice, subject=repo)
    if isinstance(error, errors.RevisionNotFoundError):
        advice = "Give model.revision a branch, tag or commit of it"
        return Problem(f"has no revision {revision}", advice=advice, subject=repo)
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        subject = f"{wanted} at revision {revision}" if revision else wanted
        advice = f"Check the name; if it is private, {_LOG_IN}"
        return Problem("was not found, as a folder here or on the hub", advice=advice, subject=subject)
    if status in (401, 403):
        advice = f"If it is gated or private, {_LOG_IN}; or give a local copy as {key}"
        return Problem(f"cannot be read: the hub denied access (HTTP {status})", advice=advice, subject=repo)
    if status == 429:
        cause = "cannot be read: the hub is limiting this machine's requests (HTTP 429)"
        return Problem(cause, advice=f"Wait a few minutes, or {_LOG_IN}", subject=repo)
    if isinstance(error, errors.HFValidationError):
        return Problem(f"is not a valid hub id: {first_line(error)}", subject=repo)
    return None


def _transfer_problem(error: BaseException, key: str, wanted: str) -> Problem:
    """Returns the problem with the disk or the network that stopped the download of `wanted`."""
    if _DISK_FULL.search(str(error)):
        cause = f"cannot be saved: {constants.HF_HUB_CACHE} is full"
        advice = "Free space, or move HF_HOME"
    elif isinstance(error, OSError) and error.filename:
        cause = f"cannot be saved: {first_line(error)}"
        advice = "Check HF_HOME"
    elif constants.HF_HUB_OFFLINE:
        cause = "has not been downloaded and HF_HUB_OFFLINE is set"
        advice = "Unset it for one run"
    else:
        # The error's own text may quote a proxy's address with its password, so it is left out.
        status = _http_status(error)
        reason = f"HTTP {status}" if status else type(error).__name__
        cause = f"has not been downloaded and the hub cannot be reached ({reason})"
        advice = f"Check the network, or give a local copy as {key}"
    return Problem(cause, advice=advice, subject=wanted)


def _http_status(error: BaseException) -> int | None:
    """Returns the status of the hub's response, or None if the error came with no response."""
    return getattr(getattr(error, "response", None), "status_code", None)
