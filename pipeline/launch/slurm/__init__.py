"""Slurm: the allocation that we are in, and the job that we submit from outside one."""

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
from pipeline.system.processes import python_module

_TIMEOUT_S = 60
# With --overlap, a step does not wait for the cores of the one that started it.
_STEP = ("srun", "--overlap", "--export=ALL", "--cpu-bind=none")
_ONE_TASK = (*_STEP, "--mpi=none", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1")
# With one of these from the allocation, srun shows each rank only its own GPU, and NCCL cannot reach the others.
# --gpu-bind=none is no cure: Slurm 22.05 then unsets CUDA_VISIBLE_DEVICES, which may show other jobs' GPUs.
_BINDING = re.compile(r"SLURM_((GPUS|TRES)_PER_TASK|(GPU|TRES)_BIND|NTASKS_PER_(GPU|TRES))")
# Variables for sbatch that contradict the Plan, and that our options may not override.
_OVERRULING = re.compile(r"SBATCH_((GPUS\w*|ERROR|WAIT|ARRAY_INX)=|(GRES|TRES_PER_TASK)=.*gpu)")
# Any other state is that of a job that still exists, since Slurm keeps adding such states.
_FINAL = re.compile("COMPLETED|CANCELLED|FAILED|TIMEOUT|NODE_FAIL|PREEMPTED|BOOT_FAIL|DEADLINE|OUT_OF_MEMORY|REVOKED")


@dataclass(frozen=True)
class Node:
    name: str
    cpus: int
    tasks: int


def allocation_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def on_allocated_node() -> bool:
    """salloc may leave its shell on the login node."""
    return bool(allocation_id() and os.environ.get("SLURMD_NODENAME"))


def require(program: str) -> None:
    if not shutil.which(program):
        cause = f"needs {program}, which is not on PATH"
        raise Refused(Problem(cause, (), "Run this on a login node of the cluster", "launch", "slurm"))


def ask(*words: str) -> str:
    """What one of Slurm's commands prints."""
    require(words[0])
    env = {name: value for name, value in os.environ.items() if not _OVERRULING.match(f"{name}={value}")}
    try:
        done = subprocess.run(
            words, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=_TIMEOUT_S, env=env
        )
    except subprocess.TimeoutExpired:
        raise Refused(f"{words[0]} did not answer in {_TIMEOUT_S} s. Check the cluster with sinfo.") from None
    if done.returncode:
        said = " ".join(done.stderr.split()) or f"{words[0]} exited with status {done.returncode}"
        raise Refused(f"{said.rstrip('.')}. Check the launch settings, and the cluster with sinfo.")
    return done.stdout + done.stderr * ("--mpi=list" in words)  # which older versions print there


def allocated_nodes() -> list[Node]:
    names = ask("scontrol", "show", "hostnames", os.environ.get("SLURM_JOB_NODELIST", "")).split()
    cpus = _for_each_node("SLURM_JOB_CPUS_PER_NODE") or [1] * len(names)
    tasks = _for_each_node("SLURM_TASKS_PER_NODE")
    # A step overwrites the job's tasks with its own.
    return [Node(*node) for node in zip(names, cpus, tasks if len(tasks) == len(names) else cpus, strict=True)]


def _for_each_node(variable: str) -> list[int]:
    """`4(x2),1` is 4, 4, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(variable, ""))
    return [int(number) for number, times in runs for _ in range(int(times or 1))]


def has_gpus(partition: str | None) -> bool:
    """Whether a job might be given one. In doubt, it might."""
    try:
        if job_id := allocation_id():
            return bool(re.search(r"gres[/:]gpu", ask("scontrol", "show", "job", job_id)))
        return "gpu" in ask("sinfo", "--noheader", "--format=%G", *([f"--partition={partition}"] if partition else []))
    except Refused:
        return True


def pmi_types() -> list[str]:
    """What `srun --mpi` takes. Newer versions list the kinds of pmix on a line of their own."""
    return re.findall(r"(?:^\s+|^srun: |available: |,)(\w+)(?=,|$)", ask("srun", "--mpi=list"), re.M)


def shell_on(node: str) -> tuple[str, ...]:
    return (*_ONE_TASK, f"--nodelist={node}", "sh", "-c")


def srun(pmi: str, world_size: int, hosts: Sequence[Host], cpus_per_rank: int | None) -> tuple[str, ...]:
    """Without the right --mpi, srun starts N worlds of one rank. Hosts are known only inside the allocation."""
    words = [*_STEP, f"--mpi={pmi}", f"--ntasks={world_size}", "--kill-on-bad-exit=1"]
    if hosts:
        each = ",".join(host.name for host in hosts for _ in range(host.ranks))
        words += ["--distribution=arbitrary", f"--nodelist={each}", f"--cpus-per-task={cpus_per_rank}"]
    unset = [word for name in sorted(filter(_BINDING.fullmatch, os.environ)) for word in ("-u", name)]
    return ("env", *unset, *words) if unset else tuple(words)


def builds_for_gpu(plan: Plan) -> bool:
    return plan.device.is_gpu and any(each.stages["build"].action == "build" for each in plan.builds)


def resources(plan: Plan, job: SlurmJob) -> list[str]:
    """What the job asks for. One that starts no ranks needs one task, and a GPU only to build."""
    running = plan.stages["run"].action == "run"
    nodes, tasks = (job.nodes, plan.launch.ranks_per_host) if running else (1, 1)
    wanted = [f"--nodes={nodes}", f"--ntasks-per-node={tasks}"]
    if (plan.device.is_gpu and running) or builds_for_gpu(plan):
        gpus = max([tasks, *(device + 1 for device in plan.launch.devices)])
        wanted.append(f"--gres=gpu:{job.gpu_type}:{gpus}" if job.gpu_type else f"--gres=gpu:{gpus}")
    return wanted


def sbatch_options(plan: Plan, job: SlurmJob, log: Path) -> list[str]:
    usual = ["--job-name=pipeline", "--no-requeue", f"--output={str(log).replace('%', '%%')}", "--open-mode=append"]
    return [*usual, *resources(plan, job), *job.options]


def batch_script(plan: Plan, job: SlurmJob, folder: Path, log: Path) -> str:
    command, env = python_module("pipeline")
    env |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}  # all was fetched before the job was submitted
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {_quoted(option)}" for option in sbatch_options(plan, job, log)),
        "",
        *(f"export {name}={shlex.quote(value)}" for name, value in env.items()),
        f"exec {shlex.join([*command, 'resume', str(folder)])}",
    ]
    return "\n".join(lines) + "\n"


def _quoted(option: str) -> str:
    """sbatch reads its lines much as a shell would, but expands nothing."""
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return option
    return name + equals + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def why_stopped(job_id: str, log: str) -> str | None:
    """Slurm writes it in the job's output before it sends any signal."""
    found = re.search(rf"\*\*\* JOB {job_id} ON \S+ CANCELLED AT \S+ (DUE TO[A-Z ]+)?", log)
    return f"was cancelled {found[1] or ''}".strip().lower() if found else None


class Submitted:
    """A batch job."""

    def __init__(self, job_id: str) -> None:
        self.id = job_id

    @classmethod
    def of(cls, script: Path, options: Sequence[str]) -> "Submitted":
        """The script has the options too, but SBATCH_* variables override its lines."""
        return cls(ask("sbatch", "--parsable", *options, str(script)).split()[-1].partition(";")[0])

    def state(self) -> str | None:
        """In Slurm's words, while the job is queued or running. A controller that is busy has lost no job."""
        try:
            state, _, reason = ask("squeue", "--noheader", f"--jobs={self.id}", "--format=%T %r").strip().partition(" ")
        except Refused as refusal:
            return None if "Invalid job id" in refusal.problems[0] else "out of squeue's sight"
        if not state or _FINAL.fullmatch(state):
            return None
        return state.lower() + (f" ({reason})" if reason != "None" else "")

    def ending(self) -> str:
        try:
            found = re.search(r"JobState=(\w+)", ask("scontrol", "show", "job", self.id))
        except Refused:
            found = None
        return f"ended as {found[1]}" if found else "ended"

    def cancel(self) -> None:
        ask("scancel", self.id)


class Step:
    """The batch script, run on a node of the allocation that this shell holds."""

    def __init__(self, script: Path, log: Path) -> None:
        self.id = str(allocation_id())
        first = allocated_nodes()[0]
        words = [*_ONE_TASK, f"--nodelist={first.name}", f"--cpus-per-task={first.cpus}", "sh", str(script)]
        with log.open("ab") as output:
            self._srun = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    def state(self) -> str | None:
        return "running" if self._srun.poll() is None else None

    def ending(self) -> str:
        return f"ended its step with status {self._srun.returncode}"

    def cancel(self) -> None:
        self._srun.terminate()
