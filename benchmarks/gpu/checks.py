"""Cases that run the command as a user would, and pass or fail."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.report import Figures
from pipeline.store.records import RunFolder

_KEPT_METRICS = ("top1_agreement", "kl", "prefill_kl", "decode_kl", "max_logit_error", "compared_positions")


def run(bench: Bench, figures: Figures, group: str, overrides: Sequence[str], *, compares: bool) -> None:
    """Runs `pipeline`, and adds its metrics, checks and stage times to `figures`.

    Raises RuntimeError if a check fails, if it ran on the CPU outside a rehearsal, or if `compares` is set and it made
    no comparison with transformers.
    """
    result = bench.command(*bench.placed(group, overrides))
    metrics = result["metrics"]
    figures |= {name: metrics[name] for name in _KEPT_METRICS if name in metrics}
    figures |= {name: result[name] for name in ("status", "checks", "hardware")}
    figures["stage_seconds"] = {name: stage["seconds"] for name, stage in result["stages"].items()}
    if "kl" in metrics:
        figures["summary"] = f"top-1 {metrics['top1_agreement']:.3f}, KL {metrics['kl']:.2g}"
    else:
        figures["summary"] = f"{metrics['output_tokens']:,.0f} tokens"

    plan = RunFolder(Path(result["run_dir"])).read_plan()
    figures["backend"] = plan.engine.backend
    if not (plan.device.is_gpu or bench.tiny):
        raise RuntimeError(f"It ran on the CPU, with backend={plan.engine.backend}.")
    failed = [check for check in result["checks"] if not check["passed"]]
    if failed or (compares and "kl" not in metrics):
        raise RuntimeError(f"It ended {result['status']}: {failed or result['skipped_checks']}")


def first_command(bench: Bench, figures: Figures) -> None:
    """Runs the README's first command, with a model that is small enough to carry to a machine with no network."""
    run(bench, figures, "pythia", [f"model={bench.pythia}"], compares=True)


def pythia_float32(bench: Bench, figures: Figures) -> None:
    """Runs Pythia on backend=torch in float32, and checks it against transformers."""
    run(bench, figures, "pythia", [f"model={bench.pythia}", "backend=torch", "dtype=float32"], compares=True)


def doctor(bench: Bench, figures: Figures) -> None:
    """Runs `pipeline doctor --deep`, and adds its trials to `figures`. Raises unless it passes and tried torch."""
    result = bench.command("doctor", "--deep")
    figures["trials"] = [trial for trial in result["trials"] if trial["status"] != "skipped"]
    ours = [trial for trial in figures["trials"] if trial["backend"] == "torch"]
    figures["summary"] = "; ".join(f"torch {trial['layout']}: {trial['detail']}" for trial in ours)
    if result["status"] != "ok" or not ours:
        raise RuntimeError(f"It ended {result['status']}: {result['trials']}")


SMALL = {"first_command": first_command, "pythia_float32": pythia_float32, "doctor": doctor}
