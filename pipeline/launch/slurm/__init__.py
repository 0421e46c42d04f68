"""Runs Slurm's commands: reads the current allocation, builds srun and sbatch commands, and follows a job."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import Problem, Refused
from pipeline.spec.launch import Host, SlurmJob
from pipeline.spec.plan import Plan
from pipeline.system.processes import python_module_command

_COMMAND_TIMEOUT_S = 60
# With --overlap, a step does not wait for the cores of the step that started it.
_SRUN = ("srun", "--overlap", "--export=ALL", "--cpu-bind=none")
_SRUN_ONE_TASK = (*_SRUN, "--mpi=none", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1")
# If the allocation sets one of these, srun shows each rank only its own GPU, and NCCL cannot reach the others.
# --gpu-bind=none does not help: Slurm 22.05 then unsets CUDA_VISIBLE_DEVICES, which may show other jobs' GPUs.
_GPU_BINDING_VARIABLES = re.compile(r"SLURM_((GPUS|TRES)_PER_TASK|(GPU|TRES)_BIND|NTASKS_PER_(GPU|TRES))")
# Matches NAME=value for the variables of sbatch that contradict the plan, and that our options might not override.
_CONFLICTING_VARIABLES = re.compile(r"SBATCH_((GPUS\w*|ERROR|WAIT|ARRAY_INX)=|(GRES|TRES_PER_TASK)=.*gpu)")
# A job in any other state is taken to still exist, since Slurm keeps adding such states.
_FINAL_STATES = {
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
    "REVOKED",
}


@dataclass(frozen=True)
class AllocatedNode:
    """A node of the current allocation, with the CPUs and tasks that the job has on it."""

    name: str
    cpus: int
    tasks: int


def allocation_id() -> str | None:
    """Returns the id of the Slurm job that this process is in, if any."""
    return os.environ.get("SLURM_JOB_ID")


def on_allocated_node() -> bool:
    """Returns whether this process is on a compute node of its allocation. salloc may leave it on the login node."""
    return bool(allocation_id() and os.environ.get("SLURMD_NODENAME"))


def require_program(program: str) -> None:
    """Raises Refused if one of Slurm's programs is not on PATH."""
    if not shutil.which(program):
        cause = f"needs {program}, which is not on PATH"
        raise Refused(Problem(cause, advice="Run this on a login node of the cluster", key="launch", value="slurm"))


def run_command(*command: str) -> str:
    """Runs one of Slurm's commands and returns its output. Raises Refused if it is missing, fails or times out.

    The user's SBATCH_* variables that would contradict the plan are left out of its environment.
    """
    program = command[0]
    require_program(program)
    env = {name: value for name, value in os.environ.items() if not _CONFLICTING_VARIABLES.match(f"{name}={value}")}
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=_COMMAND_TIMEOUT_S, env=env
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"{program} did not answer in {_COMMAND_TIMEOUT_S} s. Check the cluster with sinfo.") from None

    if process.returncode:
        error = " ".join(process.stderr.split()) or f"{program} exited with status {process.returncode}"
        raise Refused(f"{error.rstrip('.')}. Check the launch settings, and the cluster with sinfo.")
    if "--mpi=list" in command:  # older versions print that list to stderr
        return process.stdout + process.stderr
    return process.stdout


def allocated_nodes() -> list[AllocatedNode]:
    """Returns the nodes of the allocation that this process is in. Raises Refused if scontrol fails."""
    names = run_command("scontrol", "show", "hostnames", os.environ.get("SLURM_JOB_NODELIST", "")).split()
    cpus = _read_per_node_counts("SLURM_JOB_CPUS_PER_NODE") or [1] * len(names)
    tasks = _read_per_node_counts("SLURM_TASKS_PER_NODE")
    if len(tasks) != len(names):  # a step has overwritten the job's tasks with its own
        tasks = cpus
    return [AllocatedNode(*fields) for fields in zip(names, cpus, tasks, strict=True)]


def _read_per_node_counts(variable: str) -> list[int]:
    """Returns a variable's number for each node, or an empty list if it is unset. Slurm writes 4, 4, 1 as `4(x2),1`."""
    counts = []
    for number, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, "")):
        counts += [int(number)] * int(repeats or 1)
    return counts


def may_have_gpus(partition: str | None) -> bool:
    """Returns whether the allocation has a GPU, or a job in this partition could get one. True if Slurm cannot say."""
    job_id = allocation_id()
    sinfo = ["sinfo", "--noheader", "--format=%G"]
    if partition:
        sinfo.append(f"--partition={partition}")
    try:
        if job_id:
            return bool(re.search(r"gres[/:]gpu", run_command("scontrol", "show", "job", job_id)))
        return "gpu" in run_command(*sinfo)
    except Refused:
        return True


def pmi_types() -> list[str]:
    """Returns the values that `srun --mpi` takes. Newer versions list the kinds of pmix on a line of their own."""
    listing = run_command("srun", "--mpi=list")
    return re.findall(r"(?:^\s+|^srun: |available: |,)(\w+)(?=,|$)", listing, re.M)


def remote_shell(node: str) -> tuple[str, ...]:
    """Returns a command that runs, on this node, the shell command that is appended to it."""
    return (*_SRUN_ONE_TASK, f"--nodelist={node}", "sh", "-c")


def srun_command(pmi: str, world_size: int, hosts: Sequence[Host], cpus_per_rank: int | None) -> tuple[str, ...]:
    """Returns the srun command that goes before a rank's command. `hosts` are known only inside an allocation.

    Without the right `pmi`, srun would start N MPI worlds of one rank each.
    """
    command = [*_SRUN, f"--mpi={pmi}", f"--ntasks={world_size}", "--kill-on-bad-exit=1"]
    if hosts:
        node_of_each_rank = ",".join(host.name for host in hosts for _ in range(host.ranks))
        command += ["--distribution=arbitrary", f"--nodelist={node_of_each_rank}", f"--cpus-per-task={cpus_per_rank}"]

    unset_options = []
    for name in sorted(os.environ):
        if _GPU_BINDING_VARIABLES.fullmatch(name):
            unset_options += ["-u", name]
    if unset_options:
        command = ["env", *unset_options, *command]
    return tuple(command)


def builds_for_gpu(plan: Plan) -> bool:
    """Returns whether the plan has to build a GPU engine: its own, or its draft's."""
    return plan.device.is_gpu and any(build.stages["build"].action == "build" for build in plan.builds)


def resource_options(plan: Plan, job: SlurmJob) -> list[str]:
    """Returns the sbatch options for the job's nodes, tasks and GPUs.

    A job that starts no ranks needs one task, and needs a GPU only to build.
    """
    starts_ranks = plan.stages["run"].action == "run"
    num_nodes = job.nodes if starts_ranks else 1
    tasks_per_node = plan.launch.ranks_per_host if starts_ranks else 1
    options = [f"--nodes={num_nodes}", f"--ntasks-per-node={tasks_per_node}"]

    if (plan.device.is_gpu and starts_ranks) or builds_for_gpu(plan):
        highest_device = max(plan.launch.devices, default=0)
        num_gpus = max(tasks_per_node, highest_device + 1)
        gres = f"gpu:{job.gpu_type}" if job.gpu_type else "gpu"
        options.append(f"--gres={gres}:{num_gpus}")
    return options


def sbatch_options(plan: Plan, job: SlurmJob, log: Path) -> list[str]:
    """Returns all of the job's options for sbatch."""
    log_pattern = str(log).replace("%", "%%")  # sbatch expands %j and the like
    fixed_options = ["--job-name=pipeline", "--no-requeue", f"--output={log_pattern}", "--open-mode=append"]
    return [*fixed_options, *resource_options(plan, job), *job.options]


def batch_script(plan: Plan, job: SlurmJob, folder: Path, log: Path) -> str:
    """Returns the text of the job's script, which runs `pipeline resume` on the run's folder."""
    command, env = python_module_command("pipeline")
    env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}  # everything is fetched before the job is submitted

    lines = ["#!/bin/sh"]
    lines += [f"#SBATCH {_quote_sbatch_option(option)}" for option in sbatch_options(plan, job, log)]
    lines.append("")
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    lines.append(f"exec {shlex.join([*command, 'resume', str(folder)])}")
    return "\n".join(lines) + "\n"


def _quote_sbatch_option(option: str) -> str:
    """Returns an option as an #SBATCH line needs it. sbatch reads quotes as a shell would, but expands nothing."""
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'{name}="{escaped}"'


def cancellation_reason(job_id: str, log: str) -> str | None:
    """Returns a phrase such as "was cancelled due to time limit", or None if the job's log shows no cancellation.

    Slurm writes the reason to the log before it sends any signal.
    """
    match = re.search(rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+ (DUE TO[A-Z ]+)?", log)
    if not match:
        return None
    reason = match[1] or ""
    return f"was cancelled {reason}".strip().lower()


class BatchJob:
    """A job that was submitted with sbatch."""

    def __init__(self, job_id: str) -> None:
        self.id = job_id

    @classmethod
    def submit(cls, script: Path, options: Sequence[str]) -> "BatchJob":
        """Submits a script and returns its job. Raises Refused if Slurm does not take it.

        The options go on the command line too, because SBATCH_* variables override a script's #SBATCH lines.
        """
        output = run_command("sbatch", "--parsable", *options, str(script))
        job_id, _, _cluster = output.split()[-1].partition(";")
        return cls(job_id)

    def state(self) -> str | None:
        """Returns the job's state and reason, such as "pending (Priority)", or None once the job has ended."""
        try:
            output = run_command("squeue", "--noheader", f"--jobs={self.id}", "--format=%T %r")
        except Refused as refusal:
            if "Invalid job id" in refusal.problems[0]:
                return None
            return "in an unknown state (squeue failed)"  # a busy controller has not lost the job

        state, _, reason = output.strip().partition(" ")
        if not state or state in _FINAL_STATES:
            return None
        if reason == "None":
            return state.lower()
        return f"{state.lower()} ({reason})"

    def describe_end(self) -> str:
        """Returns a phrase that says how the job ended, such as "ended as CANCELLED"."""
        try:
            match = re.search(r"JobState=(\w+)", run_command("scontrol", "show", "job", self.id))
        except Refused:
            match = None
        return f"ended as {match[1]}" if match else "ended"

    def cancel(self) -> None:
        """Cancels the job. Raises Refused if scancel fails."""
        run_command("scancel", self.id)


class JobStep:
    """A job step that runs the batch script on the first node of the allocation that this shell holds."""

    def __init__(self, script: Path, log: Path) -> None:
        """Starts the step, which appends its output to `log`."""
        self.id = str(allocation_id())
        node = allocated_nodes()[0]
        command = [*_SRUN_ONE_TASK, f"--nodelist={node.name}", f"--cpus-per-task={node.cpus}", "sh", str(script)]
        with log.open("ab") as output:
            self._srun = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def state(self) -> str | None:
        """Returns "running", or None once the step has ended."""
        return "running" if self._srun.poll() is None else None

    def describe_end(self) -> str:
        """Returns a phrase that says how the step ended."""
        return f"ended its step with status {self._srun.returncode}"

    def cancel(self) -> None:
        self._srun.terminate()
