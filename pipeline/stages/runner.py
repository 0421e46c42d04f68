"""Walks the stages of a Plan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pipeline.evaluation.metrics import ENGINE_SIZE
from pipeline.launch.hosts import check_hosts
from pipeline.launch.ranks import Ranks
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import Result
from pipeline.stages.artifacts import build, convert
from pipeline.stages.evaluate import evaluate
from pipeline.stages.journal import Journal
from pipeline.stages.run import run
from pipeline.store.cache import artifacts_of, clear_leftovers
from pipeline.store.files import folder_size
from pipeline.store.locks import leased
from pipeline.store.manifests import MANIFEST
from pipeline.text import MIB, count

_ARTIFACTS: tuple[Stage, ...] = ("convert", "build")


def check_ahead(plan: Plan) -> None:
    """Asks the hosts what can be asked now, so that a long build is not wasted on one that is down."""
    if plan.stages["run"].action == "run" and not plan.launch.job:
        check_hosts(plan.launch, {} if plan.stages["build"].action == "build" else _engine_file(plan))


def execute(journal: Journal) -> Result:
    """Whatever happens, the record is written and no rank is left."""
    plan, folder, observer = journal.plan, journal.folder, journal.observer
    with _recorded(journal), ExitStack() as running:
        _make_artifacts(journal)
        if plan.stages["run"].action == "run":
            with journal.stage("run"):
                ranks = _start(journal, running)
                timings = run(plan, ranks, folder, observer)
            if plan.stages["evaluate"].action == "run":
                with journal.stage("evaluate"):
                    evaluate(journal, ranks, running.close, timings)
    return journal.close()


@contextmanager
def built(journal: Journal) -> Iterator[None]:
    """Builds what is missing, and keeps it from being pruned."""
    with _recorded(journal):
        _make_artifacts(journal)
        yield
    journal.close()


@contextmanager
def loaded(journal: Journal) -> Iterator[Ranks]:
    """Builds what is missing, and keeps the ranks up."""
    with _recorded(journal), ExitStack() as running:
        _make_artifacts(journal)
        with journal.stage("run"):
            ranks = _start(journal, running)
        yield ranks
    journal.close(ranks.crash)


@contextmanager
def _recorded(journal: Journal) -> Iterator[None]:
    try:
        with leased(artifacts_of(journal.plan)):
            yield
    except BaseException as error:
        with suppress(OSError):  # a full disk must not hide the first error
            journal.close(error)
        raise


def _make_artifacts(journal: Journal) -> None:
    clear_leftovers(Path(journal.plan.cache_dir))
    for name, make in zip(_ARTIFACTS, (convert, build), strict=True):
        action = journal.plan.stages[name].action
        if action != "skip" or journal.plan.stages[name].path:
            with journal.stage(name) as outcome:
                if action != "build" or not make(journal.plan, journal.observer):
                    outcome["status"] = "skipped" if action == "skip" else "cached"
    if (engine := journal.plan.stages["build"].path) and Path(engine).is_dir():
        journal.metrics[ENGINE_SIZE.name] = folder_size(Path(engine)) / MIB


def _start(journal: Journal, running: ExitStack) -> Ranks:
    journal.observer.doing(f"starting {count(journal.plan.world_size, 'rank')}")
    check_hosts(journal.plan.launch, _engine_file(journal.plan) | {journal.folder.path / "plan.json": "the record"})
    ranks = running.enter_context(Ranks(journal.plan, journal.folder))
    journal.world_size = ranks.world_size
    return ranks


def _engine_file(plan: Plan) -> dict[Path, str]:
    manifest = Path(str(plan.stages["build"].path)) / MANIFEST
    return {manifest: "the engine"} if manifest.exists() else {}
