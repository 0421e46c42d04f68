"""Hands entries to MLflow's client, in a process that can be ended, and notes in each folder what has arrived."""

import os
import secrets
import time
from pathlib import Path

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

RECEIPT, RECEIPT_VERSION = "tracking.json", 1
_SECONDS_A_POINT = 1.0
_ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By default the client keeps trying a server that is down for minutes, and a repeated request can make a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}


class Receipt(Frozen, frozen=True):
    format_version: int
    id: str  # a tag of the tracker's run. It is written first, so a run whose reply was lost is found again
    delivered: str | None = None  # a digest of what arrived, and where
    link: str | None = None


class Delivery(Frozen, frozen=True):
    experiment: str
    entries: list[tuple[str, TrackerEntry]]  # by their ids. Any after the first are its children


def deliver(entries: list[TrackerEntry], settings: TrackSettings, scratch: Path) -> str:
    """Sends what has not arrived before, and returns a link to the first entry. Raises Failed."""
    uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    experiment = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "pipeline"

    def digest(entry: TrackerEntry) -> str:
        sent = [strip_uri_credentials(uri), experiment, entry.status, entry.started, entry.metrics]
        return digest_of([*sent, "answers"] if settings.answers else sent)

    receipts = [(entry, _receipt(Path(entry.folder))) for entry in entries]
    if all(receipt.delivered == digest(entry) for entry, receipt in receipts):
        return str(receipts[0][1].link)
    if not installed_version("mlflow-skinny", "mlflow"):
        raise Failed("its client is not installed. Try `pip install mlflow-skinny` (the mlflow extra)")
    due = [receipts[0], *((entry, receipt) for entry, receipt in receipts[1:] if receipt.delivered != digest(entry))]
    delivery = Delivery(experiment, [(receipt.id, entry) for entry, receipt in due])
    began, env = time.monotonic(), _ENV | ({"MLFLOW_TRACKING_URI": uri} if uri else {})
    # Its output may hold credentials, so it is not among the run's logs.
    with SubprocessCall(f"{__package__}.client:send", delivery, "its client", scratch / "client.log", env) as client:
        for done, (entry, receipt) in enumerate([*due[1:], due[0]]):  # a parent ends after its children
            # Only a point that arrives earns more time, so a large sweep waits no longer for a server that is stuck.
            limit = settings.timeout_s + _SECONDS_A_POINT * done
            if not client.connection.poll(max(0.0, began + limit - time.monotonic())):
                raise Failed(f"it did not finish within track.timeout_s={settings.timeout_s:g}")
            link: str = client.recv()
            _write(Path(entry.folder), replace(receipt, delivered=digest(entry), link=link))
    return link


def _receipt(folder: Path) -> Receipt:
    if not (folder / RECEIPT).exists():
        _write(folder, Receipt(RECEIPT_VERSION, secrets.token_hex(16)))
    return read_versioned(folder / RECEIPT, Receipt, RECEIPT_VERSION)


def _write(folder: Path, receipt: Receipt) -> None:
    write_atomically(folder / RECEIPT, to_json(receipt))
