"""Sends entries to MLflow, in a process of its own. An entry that is sent again updates its run, with no duplicates."""

import math
import re
from multiprocessing.connection import Connection

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from pipeline.errors import Failed
from pipeline.redaction import strip_uri_credentials
from pipeline.tracking.delivery import Delivery
from pipeline.tracking.entries import TrackerEntry

_ID_TAG = "pipeline.id"
# MLflow's status for ours. Any other is FAILED. The tag pipeline.status tells `unchecked` from `ok`.
_MLFLOW_STATUSES = {"ok": "FINISHED", "unchecked": "FINISHED", "interrupted": "KILLED", "unfinished": "RUNNING"}


def send(delivery: Delivery, driver: Connection) -> str:
    """Logs the entries to MLflow, and returns the link to the first. Each child's link is sent to `driver` in turn."""
    client = MlflowClient()
    try:
        experiment_id = _find_or_create_experiment(client, delivery.experiment)
        (parent_id, parent), *children = delivery.entries
        parent_run = _find_or_create_run(client, experiment_id, parent_id, parent)
        for child_id, child in children:
            run = _find_or_create_run(client, experiment_id, child_id, child)
            _log_entry(client, run, child, {"mlflow.parentRunId": parent_run.info.run_id})
            driver.send(_link_to(client, run))
        _log_entry(client, parent_run, parent, extra_tags={})
        return _link_to(client, parent_run)
    except MlflowException as error:
        cause = _root_cause(error)  # it is under four layers of the HTTP libraries' own errors
        if isinstance(cause, OSError) and cause.strerror:
            raise Failed(f"{strip_uri_credentials(client.tracking_uri)}: {cause.strerror}") from error
        raise


def _root_cause(error: BaseException) -> BaseException:
    """Returns the first exception in the chain that led to this one."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return error


def _find_or_create_experiment(client: MlflowClient, name: str) -> str:
    """Returns the id of the experiment with this name, after creating the experiment if there is none."""
    if not client.get_experiment_by_name(name):
        try:
            client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                raise
    return str(client.get_experiment_by_name(name).experiment_id)


def _find_or_create_run(client: MlflowClient, experiment_id: str, entry_id: str, entry: TrackerEntry) -> Run:
    """Returns MLflow's run that is tagged with this entry's id, after creating the run if there is none."""
    found = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{entry_id}'", max_results=1)
    if found:
        return found[0]
    started_ms = int(1000 * entry.started)
    return client.create_run(experiment_id, started_ms, {_ID_TAG: entry_id}, entry.name[:MAX_ENTITY_KEY_LENGTH])


def _log_entry(client: MlflowClient, run: Run, entry: TrackerEntry, extra_tags: dict[str, str]) -> None:
    """Logs the entry's metrics, settings, tags, files and status to the run.

    Unchanged metrics are left out, as is any setting that the run already has. Long values are cut to MLflow's limit.
    """
    run_id = run.info.run_id
    logged = run.data
    ended_ms = int(1000 * entry.ended)
    metrics = {_valid_key(name): value for name, value in entry.metrics.items()}
    tags = {_valid_key(name): value for name, value in (entry.tags | extra_tags).items()}

    new_metrics = [
        Metric(key, value, timestamp=ended_ms, step=0)
        for key, value in metrics.items()
        if not _is_same_value(value, logged.metrics.get(key))
    ]
    # MLflow lets no parameter change.
    new_params = [
        Param(key, value[:MAX_PARAM_VAL_LENGTH]) for key, value in entry.settings.items() if key not in logged.params
    ]
    # An empty tag is sent only to clear an earlier value.
    new_tags = [RunTag(key, value[:MAX_PARAM_VAL_LENGTH]) for key, value in tags.items() if value or key in logged.tags]
    client.log_batch(run_id, new_metrics, new_params, new_tags)

    for file in entry.files:
        client.log_artifact(run_id, file)
    client.set_terminated(run_id, _MLFLOW_STATUSES.get(entry.status, "FAILED"), ended_ms)


def _link_to(client: MlflowClient, run: Run) -> str:
    """Returns the address of the run's page, or for a store with no server, words that say where the run is."""
    uri = strip_uri_credentials(client.tracking_uri).rstrip("/")
    if uri.startswith("http"):
        return f"{uri}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return f"run {run.info.run_id} in {uri}"


def _is_same_value(value: float, logged: float | None) -> bool:
    """Returns whether a metric has been logged with this value. NaN equals NaN."""
    return logged is not None and (value == logged or (math.isnan(value) and math.isnan(logged)))


def _valid_key(name: str) -> str:
    """Returns the name in a form that MLflow accepts. A single key that it rejects would lose the whole batch."""
    return re.sub(r"[^\w.\- :]|^\.", "_", name)[:MAX_ENTITY_KEY_LENGTH]
