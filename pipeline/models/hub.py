"""Finding a model by name. Hub files are fetched one at a time, and only when needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from pipeline.errors import Problem, Refused
from pipeline.models.folder import Folder, Unavailable, local_folder
from pipeline.store import memo
from pipeline.store.files import absolute
from pipeline.text import first_line

_HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)
_HUB_PAGE = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([\w.-]+(?:/[\w.-]+)?)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_S = 10


@dataclass(frozen=True)
class HubFolder(Folder):
    def fetch(self, file: str) -> Path:
        if not self.is_local(file):
            from huggingface_hub import hf_hub_download

            with _explained(self.name, self.commit, f"{file} of {self.name}"):
                hf_hub_download(self.name, file, revision=self.commit)
        return super().fetch(file)


def open_folder(name: str, revision: str | None = None, key: str = "model.source") -> Folder:
    path = absolute(name)
    if path.is_dir():
        return local_folder(path)
    if path.exists():
        kind = "a GGUF file, which is not supported" if path.suffix == ".gguf" else "a file"
        raise Refused(Problem(f"is {kind}", (), "Give the folder that holds config.json and the weights", key, name))
    if page := _HUB_PAGE.match(name):
        raise Refused(Problem("is the address of a page, not an id", [{key: page[1]}], "", key, name))
    if not _HUB_ID.fullmatch(name):
        advice = "Check the path, or mend the id: it has no -- or .., and does not end in - or . or .git"
        raise Refused(Problem(f"is not a folder ({path}), nor a hub id like org/name", (), advice, key, name))
    return _open_hub(name, revision)


def _open_hub(repo: str, revision: str | None) -> Folder:
    """With no revision named, a model that has been downloaded stays at that commit and needs no network."""
    # Read by hand: importing the client's try_to_load_from_cache costs every plan 0.35 s, and it lists no files.
    store = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = store / "refs" / (revision or "main")
    pinned = bool(revision and _COMMIT.fullmatch(revision))
    known = revision if pinned else ref.read_text().strip() if ref.is_file() else None

    def at(commit: str, files: list[str]) -> Folder:
        return HubFolder(repo, store / "snapshots" / commit, frozenset(files), commit)

    listed = memo.recall("listings", (repo, known), list[str])
    if known and listed and (pinned or not revision):
        return at(known, listed)
    try:
        commit, files = _ask_hub(repo, revision or known)
    except Unavailable:
        snapshot = store / "snapshots" / (known or "")
        if not known or not snapshot.is_dir():
            raise
        return at(known, listed or [entry.name for entry in snapshot.iterdir()])
    memo.remember("listings", (repo, commit), files)
    if not pinned:
        with suppress(OSError):  # the hub's own client keeps this file the same way
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)
    return at(commit, files)


def _ask_hub(repo: str, revision: str | None) -> tuple[str, list[str]]:
    from huggingface_hub import HfApi

    with _explained(repo, revision, repo):
        info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_S)
    return str(info.sha), [sibling.rfilename for sibling in info.siblings or ()]


@contextmanager
def _explained(repo: str, revision: str | None, wanted: str) -> Iterator[None]:
    """Turns the hub client's errors into a sentence that says which case it is."""
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except Exception as outer:  # the client's network errors have no common base across its versions
        error = outer.__cause__ if isinstance(outer, errors.LocalEntryNotFoundError) else outer
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            problem = f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {log_in}."
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"{repo} has no revision {revision}. Give model.revision a branch, tag or commit of it."
        elif isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            at = f" at revision {revision}" if revision else ""
            problem = (
                f"{wanted}{at} was not found, as a folder here or on the hub. "
                f"Check the name; if it is private, {log_in}."
            )
        elif status in (401, 403):
            problem = (
                f"The hub denied access to {repo} (HTTP {status}). "
                f"If it is gated or private, {log_in}; or give a local copy as model.source."
            )
        elif status == 429:
            problem = f"The hub is limiting this machine's requests (HTTP 429). Wait a few minutes, or {log_in}."
        elif isinstance(error, errors.HFValidationError):
            problem = f"{repo} is not a valid hub id: {first_line(error)}"
        elif re.search("No space left on device|Disk quota exceeded", str(error)):  # Xet's errors have no errno
            problem = f"{wanted} cannot be saved: {constants.HF_HUB_CACHE} is full. Free space, or move HF_HOME."
        elif isinstance(error, OSError) and error.filename:
            problem = f"{wanted} cannot be saved: {first_line(error)}. Check HF_HOME."
        elif constants.HF_HUB_OFFLINE:
            problem = f"{wanted} has not been downloaded and HF_HUB_OFFLINE is set. Unset it for one run."
        else:
            # Not the error's own text, which may quote a proxy's address with its password.
            cause = f"HTTP {status}" if status else type(error or outer).__name__
            problem = (
                f"{wanted} has not been downloaded and the hub cannot be reached ({cause}). "
                "Check the network, or give a local copy as model.source."
            )
        raise Unavailable(problem) from None
