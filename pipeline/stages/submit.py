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
from pipeline.stages.observer import Observer, Receiver, Sender
from pipeline.store.files import write_atomically
from pipeline.store.records import RunBusy, RunFolder

_LOG, _EVENTS = "slurm.log", "progress.jsonl"
_TICK_S = 0.2
_MOST_BETWEEN_QUERIES_S = 15  # the controller is shared
_SETTLE_S = 5  # for a network file system to show what the job wrote last
_CANCEL_S = 15


def is_worth_a_job(plan: Plan) -> bool:
    return any(stage.action in ("build", "run") for each in plan.builds for stage in each.stages.values())


def check_loadable(plan: Plan) -> None:
    """An engine that is kept up answers this process, so its driver cannot be sent away as a job."""
    if (job := plan.launch.job) and (not job.allocation or slurm.builds_for_gpu(plan)):
        raise Refused(
            "launch=slurm keeps an engine up only inside an allocation, and builds for a GPU only on a node. "
            f"Get a shell on one with `salloc {' '.join(slurm.resource_options(plan, job))} srun --pty bash`."
        )


def check_not_queued(folder: RunFolder) -> None:
    job_id = folder.job_id()
    # A record may be resumed where there is no Slurm to ask.
    others = job_id and job_id != slurm.allocation_id() and not folder.result_file.exists() and shutil.which("squeue")
    if others and (state := slurm.BatchJob(str(job_id)).state()):
        raise RunBusy(
            f"{folder.path} belongs to job {job_id}, which is {state}. Wait for it, or try `scancel {job_id}`."
        )


def relayed(folder: RunFolder, observer: Observer) -> Observer:
    """In a job, the command that submitted it hears of its progress too."""
    in_job = slurm.on_allocated_node() and folder.job_script.exists()
    return Sender(folder.logs / _EVENTS, observer) if in_job else observer


def submit(journal: Journal, job: SlurmJob) -> RunResult:
    """Follows the job to its end, unless it is detached. An interruption cancels it."""
    folder, observer = journal.folder, journal.observer
    receiver, handle = Receiver(folder.logs / _EVENTS, observer), None
    try:
        _fetch(journal.plan, observer)
        handle = _hand_over(journal, job)
        if job.detach:
            observer.queued(f"detached: the job writes the record, and `scancel {handle.id}` ends it")
            return journal.result("submitted")
        _follow(handle, folder, receiver, observer)
        if not folder.result_file.exists():
            cause = f"Job {handle.id} {handle.describe_end()} before it could write a result."
            raise Failed("\n".join([cause, *_output(folder).splitlines()[-6:], f"Log: {folder.logs / _LOG}"]))
    except BaseException as error:
        if handle and not isinstance(error, Failed):
            _cancel(handle, observer)
        _close(journal, receiver, error)
        raise
    result = folder.read_result()
    if result.status in FINISHED_STATUSES:
        return result
    stopped = slurm.cancellation_reason(handle.id, _output(folder))
    raise Failed(result.error if result.error and not stopped else f"Job {handle.id} {stopped or 'was stopped'}.")


def _output(folder: RunFolder) -> str:
    log = folder.logs / _LOG
    return log.read_text(errors="replace") if log.exists() else ""


def _fetch(plan: Plan, observer: Observer) -> None:
    """Compute nodes often have no network."""
    compared = plan.stages["evaluate"].action == "run" and plan.evaluation.parity
    for each in plan.builds:
        spec, stages = each.engine.checkpoint, each.stages
        read = stages["convert"].action == "build" or not stages["build"].path  # some backends build nothing
        if spec.weights != RANDOM_WEIGHTS and (read or (compared and each is plan)):
            model, _ = open_source(each.source, spec)
            if missing := [name for name in weight_files(model) if not model.is_local(name)]:
                observer.queued("fetching the weights, so that the job needs no network")
            for name in missing:
                model.fetch(name)


def _hand_over(journal: Journal, job: SlurmJob) -> slurm.BatchJob | slurm.JobStep:
    folder = journal.folder
    write_atomically(folder.job_script, slurm.batch_script(journal.plan, job, folder.path, folder.logs / _LOG).encode())
    if job.allocation:
        return slurm.JobStep(folder.job_script, folder.logs / _LOG)
    try:
        submitted = slurm.BatchJob.submit(
            folder.job_script, slurm.sbatch_options(journal.plan, job, folder.logs / _LOG)
        )
    except Refused as refusal:
        raise Refused(f"Slurm did not take the job: {refusal.problems[0]}. See {folder.job_script}.") from None
    folder.write_job_id(submitted.id)
    journal.job_id = submitted.id
    journal.log(f"submitted job {submitted.id}")
    journal.observer.queued(f"submitted job {submitted.id}")
    return submitted


def _follow(job: slurm.BatchJob | slurm.JobStep, folder: RunFolder, receiver: Receiver, observer: Observer) -> None:
    began = next_query = time.monotonic()
    gone_at, told = None, None
    while not folder.result_file.exists():
        receiver.catch_up()
        if (now := time.monotonic()) >= next_query:
            next_query = now + min(1 + (now - began) / 10, _MOST_BETWEEN_QUERIES_S)
            state = job.state()
            gone_at = None if state else gone_at or now
            if state and state != told and not receiver.stage:
                observer.queued(f"job {job.id} is {(told := state)}")
        if gone_at and now - gone_at > _SETTLE_S:
            break
        time.sleep(_TICK_S)
    receiver.catch_up()


def _cancel(job: slurm.BatchJob | slurm.JobStep, observer: Observer) -> None:
    observer.queued(f"cancelling job {job.id}")
    with suppress(Refused):
        job.cancel()
    until = time.monotonic() + _CANCEL_S
    while job.state() and time.monotonic() < until:
        time.sleep(0.5)


def _close(journal: Journal, receiver: Receiver, error: BaseException) -> None:
    """Writes the result of a job that was cancelled, or that could not write its own."""
    with suppress(OSError):
        receiver.catch_up()
        journal.stages |= receiver.results
        if receiver.stage:
            journal.stages[receiver.stage] = StageResult("failed", 0.0)
            journal.observer.finished(receiver.stage, journal.stages[receiver.stage])
        # Cancelling signals the ranks too, and the job may take their death for a failure.
        if not journal.folder.result_file.exists() or journal.folder.read_result().status == "failed":
            journal.close(error)
