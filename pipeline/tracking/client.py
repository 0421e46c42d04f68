"""In MLflow's own process. Sending an entry again updates its run, and adds nothing that is there."""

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

_ID = "pipeline.id"
# Any other status is FAILED. The tag pipeline.status tells `unchecked` from `ok`.
_STATUSES = {"ok": "FINISHED", "unchecked": "FINISHED", "interrupted": "KILLED", "unfinished": "RUNNING"}


def send(delivery: Delivery, driver: Connection) -> str:
    """Tells the driver each child's link as it is done, and returns the first entry's."""
    client = MlflowClient()
    try:
        experiment = _experiment(client, delivery.experiment)
        (parent_id, parent), *children = delivery.entries
        top = _run(client, experiment, parent_id, parent)
        for child_id, child in children:
            run = _run(client, experiment, child_id, child)
            driver.send(_fill(client, run, child, {"mlflow.parentRunId": top.info.run_id}))
        return _fill(client, top, parent, {})
    except MlflowException as error:
        cause: BaseException = error
        while earlier := cause.__cause__ or cause.__context__:
            cause = earlier
        if isinstance(cause, OSError) and cause.strerror:  # under four layers of the HTTP libraries' own words
            raise Failed(f"{strip_uri_credentials(client.tracking_uri)}: {cause.strerror}") from error
        raise


def _experiment(client: MlflowClient, name: str) -> str:
    if not client.get_experiment_by_name(name):
        try:
            client.create_experiment(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                raise
    return str(client.get_experiment_by_name(name).experiment_id)


def _run(client: MlflowClient, experiment: str, entry_id: str, entry: TrackerEntry) -> Run:
    if found := client.search_runs([experiment], f"tags.`{_ID}` = '{entry_id}'", max_results=1):
        return found[0]
    return client.create_run(experiment, int(1000 * entry.started), {_ID: entry_id}, entry.name[:MAX_ENTITY_KEY_LENGTH])


def _fill(client: MlflowClient, run: Run, entry: TrackerEntry, family: dict[str, str]) -> str:
    run_id, there, ended = run.info.run_id, run.data, int(1000 * entry.ended)
    tags = {_key(name): value for name, value in (entry.tags | family).items()}
    metrics = {_key(name): value for name, value in entry.metrics.items()}
    client.log_batch(
        run_id,
        [Metric(key, value, ended, 0) for key, value in metrics.items() if not _same(value, there.metrics.get(key))],
        # MLflow lets no parameter change.
        [Param(key, value[:MAX_PARAM_VAL_LENGTH]) for key, value in entry.settings.items() if key not in there.params],
        [RunTag(key, value[:MAX_PARAM_VAL_LENGTH]) for key, value in tags.items() if value or key in there.tags],
    )
    for file in entry.files:
        client.log_artifact(run_id, file)
    client.set_terminated(run_id, _STATUSES.get(entry.status, "FAILED"), ended)
    where = strip_uri_credentials(client.tracking_uri).rstrip("/")
    page = f"{where}/#/experiments/{run.info.experiment_id}/runs/{run_id}"
    return page if where.startswith("http") else f"run {run_id} in {where}"


def _same(ours: float, theirs: float | None) -> bool:
    return theirs is not None and (ours == theirs or (math.isnan(ours) and math.isnan(theirs)))


def _key(name: str) -> str:
    """One name that MLflow does not take would lose the whole batch."""
    return re.sub(r"[^\w.\- :]|^\.", "_", name)[:MAX_ENTITY_KEY_LENGTH]
