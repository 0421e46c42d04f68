"""The four stages, and the walk through those that a Plan asks for."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import BuildContext, backend
from pipeline.errors import Failed
from pipeline.evaluation.check import CheckRunContext
from pipeline.evaluation.checks import planned_checks
from pipeline.evaluation.metrics import ENGINE_SIZE, Timings
from pipeline.evaluation.reference import reference_outputs
from pipeline.launch.hosts import check_hosts
from pipeline.launch.ranks import Ranks
from pipeline.models import tokenizer
from pipeline.models.checkpoint import write_checkpoint
from pipeline.models.published import RandomWeights, open_weights
from pipeline.planning.fit import measured_memory_problem
from pipeline.requests.builder import RequestBuilder
from pipeline.spec.artifacts import RANDOM_WEIGHTS, MeasuredMemory
from pipeline.spec.plan import Plan, Stage
from pipeline.spec.record import Completion, RunResult, Verdict
from pipeline.spec.work import GenerateOutput, Prompt
from pipeline.stages.journal import Journal
from pipeline.stages.observer import Observer
from pipeline.stages.probes import record_probes
from pipeline.store.cache import MANIFEST, CacheEntry, artifact_paths, remove_unfinished_builds
from pipeline.store.files import RUNTIME_CACHE_SUFFIX, folder_size
from pipeline.store.locks import hold_leases
from pipeline.store.records import GenerationsWriter, RunFolder
from pipeline.text import MIB, pluralize

_ARTIFACTS: tuple[Stage, ...] = ("convert", "build")


def check_hosts_early(plan: Plan) -> None:
    """Asks the hosts what can be asked now, so that a long build is not wasted on one that is down."""
    if plan.stages["run"].action == "run" and not plan.launch.job:
        check_hosts(plan.launch, {} if plan.stages["build"].action == "build" else _engine_file(plan))


def run_stages(journal: Journal) -> RunResult:
    """Whatever happens, the record is written and no rank is left."""
    plan, folder, observer = journal.plan, journal.folder, journal.observer
    evaluates = plan.stages["evaluate"].action == "run"
    with _recorded(journal), ExitStack() as running:
        _make_artifacts(journal)
        if plan.stages["run"].action == "run":
            with journal.stage("run"):
                ranks = _start_ranks(journal, running)
                timings = run(plan, ranks, folder, observer)
                journal.metrics |= timings.reuse_metrics(plan)
                if not evaluates:
                    _probe(journal, ranks)
            if evaluates:
                with journal.stage("evaluate"):
                    evaluate(journal, ranks, running.close, timings)
    return journal.close()


@contextmanager
def built_artifacts(journal: Journal) -> Iterator[None]:
    """Builds what is missing, and keeps it from being pruned."""
    with _recorded(journal):
        _make_artifacts(journal)
        yield
    journal.close()


@contextmanager
def loaded_ranks(journal: Journal) -> Iterator[Ranks]:
    """Builds what is missing, and keeps the ranks up for as long as one replica lives."""
    with _recorded(journal), ExitStack() as running:
        _make_artifacts(journal)
        with journal.stage("run"):
            ranks = _start_ranks(journal, running, journal.lost)
        yield ranks
    journal.close(ranks.crash)


@contextmanager
def _recorded(journal: Journal) -> Iterator[None]:
    try:
        with hold_leases(artifact_paths(journal.plan)):
            yield
    except BaseException as error:
        with suppress(OSError):  # a full disk must not hide the first error
            journal.close(error)
        raise


def _make_artifacts(journal: Journal) -> None:
    remove_unfinished_builds(Path(journal.plan.cache_dir))
    for name, make in zip(_ARTIFACTS, (convert, build), strict=True):
        actions = [plan.stages[name].action for plan in journal.plan.builds]
        if set(actions) != {"skip"} or journal.plan.stages[name].path:
            with journal.stage(name) as outcome:
                due = [plan for plan in journal.plan.builds if plan.stages[name].action == "build"]
                if not sum(make(plan, journal.observer) for plan in due):
                    outcome["status"] = "skipped" if set(actions) == {"skip"} else "cached"
    if (engine := journal.plan.stages["build"].path) and Path(engine).is_dir():
        left_by_runs = sum(map(folder_size, Path(engine).glob(f"*{RUNTIME_CACHE_SUFFIX}")))
        journal.metrics[ENGINE_SIZE.name] = (folder_size(Path(engine)) - left_by_runs) / MIB


def _start_ranks(journal: Journal, running: ExitStack, on_loss: Callable[[Failed], None] | None = None) -> Ranks:
    backend(journal.plan.engine.backend).download(journal.plan, journal.observer.doing)
    journal.observer.doing(f"starting {pluralize(journal.plan.total_ranks, 'rank')}")
    check_hosts(journal.plan.launch, _engine_file(journal.plan) | {journal.folder.path / "plan.json": "the record"})
    ranks = running.enter_context(Ranks(journal.plan, journal.folder, on_loss, journal.observer.doing))
    journal.world_size = ranks.world_size
    return ranks


def _probe(journal: Journal, ranks: Ranks) -> None:
    """The engine's last work, so that no timing, memory peak or count of reused tokens includes it."""
    journal.observer.doing("recording the probes")
    record_probes(journal.plan, ranks, journal.folder.path)


def _engine_file(plan: Plan) -> dict[Path, str]:
    manifests = (Path(str(each.stages["build"].path)) / MANIFEST for each in plan.builds)
    return {file: name for file, name in zip(manifests, ("the engine", "the draft"), strict=False) if file.exists()}


def convert(plan: Plan, observer: Observer) -> bool:
    """Returns whether there was work to do; another process may have done it since the plan was made."""
    spec = plan.engine.checkpoint

    def make(folder: Path) -> None:
        observer.doing("fetching the weights")
        random = spec.weights == RANDOM_WEIGHTS
        weights = RandomWeights(spec.model, spec.packing) if random else open_weights(plan.source, spec)
        observer.doing("writing each rank's tensors")
        write_checkpoint(folder, spec, weights.read, observer.progress)

    return CacheEntry(Path(plan.cache_dir), "checkpoint", spec).build_if_missing(make, plan.source, observer.doing)


def build(plan: Plan, observer: Observer) -> bool:
    """Returns whether there was work to do; another process may have done it since the plan was made."""
    engine, cache_dir = plan.engine, Path(plan.cache_dir)
    checkpoint = CacheEntry(cache_dir, "checkpoint", engine.checkpoint).path

    def make(folder: Path) -> Sequence[MeasuredMemory] | None:
        observer.doing(f"building for {engine.backend}")
        context = BuildContext(checkpoint, folder, cache_dir, plan.launch.devices, observer.doing, observer.progress)
        measured = backend(engine.backend).build(engine, context)
        tokenizer.write_files(plan.tokenizer_files, folder)
        return measured

    entry = CacheEntry(cache_dir, "engine", engine)
    made = entry.build_if_missing(make, plan.source, observer.doing, checkpoint)
    # One that does not fit stays in the cache: it is sound, and a larger GPU of the architecture may want it.
    needed = (plan.workload.longest or 1) + plan.generation.max_new_tokens
    if problem := measured_memory_problem(engine, entry.path, plan.device, needed):
        raise Failed(problem.sentence())
    return made


def make_completion(index: int, prompt: Prompt, answer: GenerateOutput) -> Completion:
    return Completion(
        index,
        prompt.content,
        prompt.token_ids,
        answer.token_ids,
        answer.text,
        answer.finish_reason,
        prompt.dropped_tokens,
        prompt.system,
        prompt.template_args,
    )


def run(plan: Plan, ranks: Ranks, folder: RunFolder, observer: Observer) -> Timings:
    """Rows that an earlier attempt finished are kept. The timings are of this attempt alone."""
    prompts = plan.prompts
    with GenerationsWriter(folder.path, prompts) as rows:
        wanted = [index for index in range(len(prompts)) if index not in rows]
        if not wanted and plan.stages["evaluate"].action == "run":
            wanted = list(range(len(prompts)))[: plan.concurrency]  # only to be timed
        observer.doing(f"generating, with {len(rows):,} of {len(prompts):,} kept" if rows else "generating")
        observer.progress(len(rows), len(prompts))
        builder, reuses = RequestBuilder(plan.tokenizer_files), plan.run_reuses_prefixes
        timings, started = Timings(), time.perf_counter()
        requests = (replace(builder.request(prompts[i], plan.generation), reuse_prefix=reuses) for i in wanted)
        for position, answer in ranks.answers(requests):
            index = wanted[position]
            if index not in rows:
                rows.append(make_completion(index, prompts[index], answer))
            timings.add(len(prompts[index].token_ids), answer)
            observer.progress(len(rows), len(prompts))
        timings.seconds = time.perf_counter() - started
    return timings


def evaluate(journal: Journal, ranks: Ranks, stop_ranks: Callable[[], None], timings: Timings) -> None:
    """Measures the engine while its ranks are up, and asks the reference once they have gone."""
    plan, folder, observer = journal.plan, journal.folder, journal.observer
    checks = planned_checks(plan.evaluation)
    with folder.scratch() as scratch:
        run = CheckRunContext(plan, ranks, folder, scratch, timings, observer.doing, observer.progress)
        for check in checks:
            check.measure_speed(run)
        run.metrics |= journal.metrics
        for check in checks:
            check.measure(run)
        _probe(journal, ranks)
        if run.reference_jobs:
            stop_ranks()
            questions = [question for asked, _ in run.reference_jobs for question in asked]
            with reference_outputs(plan, questions, scratch, folder.logs / "reference.log", observer.doing) as files:
                for asked, hear in run.reference_jobs:
                    hear([files.pop(0) for _ in asked])
    journal.checks = [verdict for check in checks for verdict in check.judge(run)]
    if run.num_non_finite:  # a task would otherwise report the accuracy of always picking the first choice
        run.metrics["non_finite_scores"] = run.num_non_finite
        journal.checks.append(Verdict("non_finite_scores", "<=", 0, passed=False))
    journal.metrics = run.metrics
