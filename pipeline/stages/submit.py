"""Hands a run to Slurm. The job is `pipeline resume` on the run's folder, so it writes the record itself."""

import shutil
import time
from contextlib import suppress

from pipeline.errors import Failed, Refused
from pipeline.launch import slurm
from pipeline.models.published import open_source
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.launch import SlurmJob
from pipeline.spec.plan import Plan
from pipeline.spec.record import FINISHED_STATUSES, RunResult, StageResult
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer, ProgressReader, ProgressWriter
from pipeline.store.files import write_atomically
from pipeline.store.records import RunBusy, RunFolder

_JOB_LOG = "slurm.log"
_PROGRESS_FILE = "progress.jsonl"
_NUM_SHOWN_LOG_LINES = 6
_POLL_INTERVAL_S = 0.2  # the time between looks at the job's files
_MAX_QUERY_INTERVAL_S = 15  # the longest time between queries of the job's state; Slurm's controller is shared
_SETTLE_S = 5  # the time that a network file system gets to show what the job wrote last
_CANCEL_TIMEOUT_S = 15

_JobHandle = slurm.BatchJob | slurm.JobStep


def has_work_to_do(plan: Plan) -> bool:
    """Returns whether any stage is to be built or run. If none is, there is no need for a job."""
    return any(stage.action in ("build", "run") for build in plan.builds for stage in build.stages.values())


def check_loadable(plan: Plan) -> None:
    """Raises Refused if loading the engine would need a Slurm job, since a loaded engine must answer this process."""
    job = plan.launch.job
    if job and (not job.allocation or slurm.builds_for_gpu(plan)):
        raise Refused(
            "launch=slurm keeps an engine up only inside an allocation, and builds for a GPU only on a node. "
            f"Get a shell on one with `salloc {' '.join(slurm.resource_options(plan, job))} srun --pty bash`."
        )


def check_not_queued(folder: RunFolder) -> None:
    """Raises RunBusy if another job, still queued or running, is to write this run's result."""
    job_id = folder.read_job_id()
    if not job_id or job_id == slurm.allocation_id() or folder.result_file.exists():
        return
    if not shutil.which("squeue"):  # a record may be resumed where there is no Slurm to ask
        return
    state = slurm.BatchJob(job_id).state()
    if state:
        raise RunBusy(
            f"{folder.path} belongs to job {job_id}, which is {state}. Wait for it, or try `scancel {job_id}`."
        )


def with_progress_file(folder: RunFolder, observer: Observer) -> Observer:
    """Returns the observer, or inside a job one that also reports to the command that submitted the job."""
    if slurm.on_allocated_node() and folder.job_script.exists():
        return ProgressWriter(folder.logs / _PROGRESS_FILE, observer)
    return observer


def submit(journal: Journal, job: SlurmJob) -> RunResult:
    """Submits the run as a job, waits for it, and returns its result. An interruption cancels the job.

    A detached job is not waited for, and its result has the status "submitted". Raises Refused if Slurm does not take
    the job, and Failed if the job fails or is stopped.
    """
    folder = journal.folder
    observer = journal.observer
    progress = ProgressReader(folder.logs / _PROGRESS_FILE, observer)
    handle = None
    try:
        _prefetch_weights(journal.plan, observer)
        handle = _start_job(journal, job)
        if job.detach:
            observer.queued(f"detached: the job writes the record, and `scancel {handle.id}` ends it")
            return journal.result("submitted")
        _wait_for_job(handle, folder, progress, observer)
        if not folder.result_file.exists():
            cause = f"Job {handle.id} {handle.describe_end()} before it could write a result."
            last_lines = _read_job_log(folder).splitlines()[-_NUM_SHOWN_LOG_LINES:]
            raise Failed("\n".join([cause, *last_lines, f"Log: {folder.logs / _JOB_LOG}"]))
    except BaseException as error:
        if handle and not isinstance(error, Failed):
            _cancel_job(handle, observer)
        _write_result_for_job(journal, progress, error)
        raise

    result = folder.read_result()
    if result.status in FINISHED_STATUSES:
        return result
    cancellation = slurm.cancellation_reason(handle.id, _read_job_log(folder))
    if result.error and not cancellation:
        raise Failed(result.error)
    raise Failed(f"Job {handle.id} {cancellation or 'was stopped'}.")


def _read_job_log(folder: RunFolder) -> str:
    """Returns what the job has printed, which is nothing if it never started."""
    log = folder.logs / _JOB_LOG
    return log.read_text(errors="replace") if log.exists() else ""


def _prefetch_weights(plan: Plan, observer: Observer) -> None:
    """Downloads the weights that the job will read, since compute nodes often have no network."""
    runs_reference = plan.stages["evaluate"].action == "run" and plan.evaluation.parity
    for build in plan.builds:
        spec = build.engine.checkpoint
        is_converted = build.stages["convert"].action == "build"
        is_loaded_as_published = not build.stages["build"].path  # some backends build nothing
        is_rewritten = build.engine.folder and build.stages["build"].action == "build"
        is_read = is_converted or is_loaded_as_published or is_rewritten or (runs_reference and build is plan)
        if spec.weights == RANDOM_WEIGHTS or not is_read:
            continue

        model, _ = open_source(build.source, spec)
        missing = [name for name in weight_files(model) if not model.is_local(name)]
        if missing:
            observer.queued("fetching the weights, so that the job needs no network")
        for name in missing:
            model.fetch(name)


def _start_job(journal: Journal, job: SlurmJob) -> _JobHandle:
    """Writes the job's script, starts it as a step of this allocation or else through sbatch, and returns a handle.

    A submitted job's id is stored in the folder and the journal. Raises Refused if sbatch does not take the job.
    """
    folder = journal.folder
    log = folder.logs / _JOB_LOG
    script = slurm.batch_script(journal.plan, job, folder.path, log)
    write_atomically(folder.job_script, script.encode())
    if job.allocation:
        return slurm.JobStep(folder.job_script, log)

    try:
        submitted = slurm.BatchJob.submit(folder.job_script, slurm.sbatch_options(journal.plan, job, log))
    except Refused as refusal:
        raise Refused(f"Slurm did not take the job: {refusal.problems[0]}. See {folder.job_script}.") from None
    folder.write_job_id(submitted.id)
    journal.job_id = submitted.id
    journal.log(f"submitted job {submitted.id}")
    journal.observer.queued(f"submitted job {submitted.id}")
    return submitted


def _wait_for_job(job: _JobHandle, folder: RunFolder, progress: ProgressReader, observer: Observer) -> None:
    """Reports the job's progress until it has written its result, or has ended without one."""
    started = time.monotonic()
    next_query_time = started
    ended_at = None
    reported_state = None
    while not folder.result_file.exists():
        progress.read_new_events()
        now = time.monotonic()
        if now >= next_query_time:
            next_query_time = now + min(1 + (now - started) / 10, _MAX_QUERY_INTERVAL_S)
            state = job.state()
            ended_at = None if state else ended_at or now  # a job that has ended has no state
            if state and state != reported_state and not progress.current_stage:
                observer.queued(f"job {job.id} is {state}")
                reported_state = state
        if ended_at and now - ended_at > _SETTLE_S:
            break
        time.sleep(_POLL_INTERVAL_S)
    progress.read_new_events()


def _cancel_job(job: _JobHandle, observer: Observer) -> None:
    """Cancels the job, and waits a short while for it to end."""
    observer.queued(f"cancelling job {job.id}")
    with suppress(Refused):
        job.cancel()
    deadline = time.monotonic() + _CANCEL_TIMEOUT_S
    while job.state() and time.monotonic() < deadline:
        time.sleep(0.5)


def _write_result_for_job(journal: Journal, progress: ProgressReader, error: BaseException) -> None:
    """Writes result.json for a job that was cancelled or could not write its own, with the stages that it reported.

    A result that the job did write is replaced only if its status is "failed".
    """
    with suppress(OSError):
        progress.read_new_events()
        journal.stages |= progress.results
        stage = progress.current_stage
        if stage:
            journal.stages[stage] = StageResult("failed", 0.0)
            journal.observer.finished(stage, journal.stages[stage])
        # Cancelling signals the ranks too, and the job may take their death for a failure.
        if not journal.folder.result_file.exists() or journal.folder.read_result().status == "failed":
            journal.close(error)
