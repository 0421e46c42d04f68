"""Hands entries to MLflow's client, in a process that can be ended, and notes in each folder what has arrived."""

import os
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.config.schema import TrackSettings
from pipeline.errors import Failed
from pipeline.redaction import strip_uri_credentials
from pipeline.spec.base import Frozen
from pipeline.store.digests import digest_of
from pipeline.store.files import read_versioned, to_json, write_atomically
from pipeline.system.host import installed_version
from pipeline.system.processes import SubprocessCall
from pipeline.tracking.entries import TrackerEntry

RECEIPT_FILE = "tracking.json"
RECEIPT_VERSION = 1
_EXTRA_SECONDS_PER_POINT = 1.0
_CLIENT_ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By default the client keeps trying a server that is down for minutes, and a repeated request can make a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}


class Receipt(Frozen, frozen=True):
    """tracking.json: which of the tracker's runs stands for a folder, and what it has been sent."""

    format_version: int
    id: str  # a tag of the tracker's run. It is written first, so a run whose reply was lost is found again
    delivered: str | None = None  # a digest of what arrived, and where
    link: str | None = None


class Delivery(Frozen, frozen=True):
    """What the client's process is asked to send."""

    experiment: str
    entries: list[tuple[str, TrackerEntry]]  # each entry with its id. Any after the first are the first's children


class _Upload(NamedTuple):
    """An entry, with its folder's receipt and the digest that the receipt has once the entry has arrived."""

    entry: TrackerEntry
    receipt: Receipt
    digest: str

    @property
    def has_arrived(self) -> bool:
        return self.receipt.delivered == self.digest


def deliver(entries: list[TrackerEntry], settings: TrackSettings, scratch: Path) -> str:
    """Sends the entries that have not arrived before, and returns the link to the first entry.

    Any entries after the first are its children. Each entry's folder gets a receipt, tracking.json. Raises Failed if
    the client is not installed, fails, or runs out of time.
    """
    uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "pipeline"
    uploads = []
    for entry in entries:
        digest = _digest_of_entry(entry, uri, experiment, with_answers=settings.answers)
        uploads.append(_Upload(entry, _read_or_create_receipt(Path(entry.folder)), digest))

    parent = uploads[0]
    new_children = [upload for upload in uploads[1:] if not upload.has_arrived]
    if parent.has_arrived and not new_children:
        return str(parent.receipt.link)
    if not installed_version("mlflow-skinny", "mlflow"):
        raise Failed("its client is not installed. Try `pip install mlflow-skinny` (the mlflow extra)")

    delivery = Delivery(experiment, [(upload.receipt.id, upload.entry) for upload in [parent, *new_children]])
    env = dict(_CLIENT_ENV)
    if uri:
        env["MLFLOW_TRACKING_URI"] = uri
    started = time.monotonic()
    # The client's output may hold credentials, so it is not among the run's logs.
    with SubprocessCall(f"{__package__}.client:send", delivery, "its client", scratch / "client.log", env) as client:
        for num_arrived, upload in enumerate([*new_children, parent]):  # a parent ends after its children
            # Only a point that arrives earns more time, so a large sweep waits no longer for a server that is stuck.
            deadline = started + settings.timeout_s + _EXTRA_SECONDS_PER_POINT * num_arrived
            if not client.connection.poll(max(0.0, deadline - time.monotonic())):
                raise Failed(f"it did not finish within track.timeout_s={settings.timeout_s:g}")
            link: str = client.recv()
            _write_receipt(Path(upload.entry.folder), replace(upload.receipt, delivered=upload.digest, link=link))
    return link


def _digest_of_entry(entry: TrackerEntry, uri: str, experiment: str, *, with_answers: bool) -> str:
    """Returns a digest that changes whenever the entry has to be sent again."""
    parts = [strip_uri_credentials(uri), experiment, entry.status, entry.started, entry.metrics]
    if with_answers:
        parts.append("answers")
    return digest_of(parts)


def _read_or_create_receipt(folder: Path) -> Receipt:
    """Returns the folder's receipt, after writing one with a new id if it has none."""
    if not (folder / RECEIPT_FILE).exists():
        _write_receipt(folder, Receipt(RECEIPT_VERSION, secrets.token_hex(16)))
    return read_versioned(folder / RECEIPT_FILE, Receipt, RECEIPT_VERSION)


def _write_receipt(folder: Path, receipt: Receipt) -> None:
    write_atomically(folder / RECEIPT_FILE, to_json(receipt))
