"""Runs the stages that a Plan asks for: convert, build, run and evaluate."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import BuildContext, get_backend
from pipeline.errors import Failed
from pipeline.evaluation.check import CheckRunContext
from pipeline.evaluation.checks import planned_checks
from pipeline.evaluation.metrics import ENGINE_SIZE, KV_CACHE_FORECAST, KV_CACHE_TOKENS, Timings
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


def check_hosts_early(plan: Plan) -> None:
    """Raises Refused if a host cannot run the ranks, so that a long build is not wasted on one that is down.

    It checks nothing for a Slurm job, or for a plan that starts no ranks.
    """
    if plan.stages["run"].action != "run" or plan.launch.job:
        return
    files = get_backend(plan.engine.backend).runner.shared_files(plan)
    if plan.stages["build"].action != "build":
        files |= _engine_manifests(plan)
    check_hosts(plan.launch, files)


def run_stages(journal: Journal) -> RunResult:
    """Runs the planned stages, and returns the result. Raises Failed if a stage fails.

    However it ends, result.json is written and no rank is left running.
    """
    plan = journal.plan
    will_evaluate = plan.stages["evaluate"].action == "run"
    with _leased_and_recorded(journal), ExitStack() as running:
        _make_artifacts(journal)
        if plan.stages["run"].action == "run":
            with journal.stage("run"):
                ranks = _start_ranks(journal, running)
                timings = generate(plan, ranks, journal.folder, journal.observer)
                journal.metrics |= timings.reuse_metrics(plan)
                if not will_evaluate:
                    _record_probes(journal, ranks)
            if will_evaluate:
                with journal.stage("evaluate"):
                    evaluate(journal, ranks, running.close, timings)
    return journal.close()


@contextmanager
def built_artifacts(journal: Journal) -> Iterator[None]:
    """Builds the missing artifacts, protects them from pruning during the block, and then writes result.json."""
    with _leased_and_recorded(journal):
        _make_artifacts(journal)
        yield
    journal.close()


@contextmanager
def loaded_ranks(journal: Journal) -> Iterator[Ranks]:
    """Builds the missing artifacts, and yields the started ranks, which serve while any replica lives.

    After the block, the ranks are stopped and result.json is written.
    """
    with _leased_and_recorded(journal), ExitStack() as running:
        _make_artifacts(journal)
        with journal.stage("run"):
            ranks = _start_ranks(journal, running, journal.record_lost_replica)
        yield ranks
    journal.close(ranks.crash)


def convert(plan: Plan, observer: Observer) -> bool:
    """Writes the checkpoint into the cache, and returns True. Returns False if an intact one is there by now."""
    spec = plan.engine.checkpoint

    def write(folder: Path) -> None:
        observer.doing("fetching the weights")
        is_random = spec.weights == RANDOM_WEIGHTS
        weights = RandomWeights(spec.model, spec.packing) if is_random else open_weights(plan.source, spec)
        observer.doing("writing each rank's tensors")
        write_checkpoint(folder, spec, weights.read, observer.progress)

    entry = CacheEntry(Path(plan.cache_dir), "checkpoint", spec)
    return entry.build_if_missing(write, plan.source, observer.doing)


def build(plan: Plan, observer: Observer) -> bool:
    """Builds the engine into the cache, and returns True. Returns False if an intact one is there by now.

    Raises Failed if the builder's own figures show that the engine does not fit the GPU.
    """
    engine = plan.engine
    cache_dir = Path(plan.cache_dir)
    checkpoint = CacheEntry(cache_dir, "checkpoint", engine.checkpoint).path
    backend = get_backend(engine.backend)

    def write(folder: Path) -> Sequence[MeasuredMemory] | None:
        observer.doing(f"building for {engine.backend}")
        context = BuildContext(
            checkpoint=checkpoint,
            folder=folder,
            cache_dir=cache_dir,
            devices=plan.launch.devices,
            report_status=observer.doing,
            report_progress=observer.progress,
        )
        measured = None
        if backend.builder:
            measured = backend.builder.build(engine, context)
        else:
            assert backend.folder_builder, "the planner skips this stage for a backend that builds nothing"
            backend.folder_builder.build(plan, context)
        tokenizer.write_files(plan.tokenizer_files, folder)
        return measured

    entry = CacheEntry(cache_dir, "engine", engine.artifact)
    was_built = entry.build_if_missing(write, plan.source, observer.doing, base=checkpoint)
    # An engine that does not fit stays in the cache: it is sound, and a larger GPU of the architecture may want it.
    needed_seq_len = (plan.workload.longest or 1) + plan.generation.max_new_tokens
    problem = measured_memory_problem(engine, entry.path, plan.device, needed_seq_len)
    if problem:
        raise Failed(problem.sentence())
    return was_built


def generate(plan: Plan, ranks: Ranks, folder: RunFolder, observer: Observer) -> Timings:
    """Answers the prompts that no earlier attempt answered, writes generations.jsonl, and returns the timings.

    The timings are of this attempt alone. If no prompt is left and speed is measured, some are sent again to be
    timed.
    """
    prompts = plan.prompts
    with GenerationsWriter(folder.path, prompts) as rows:
        indices = [index for index in range(len(prompts)) if index not in rows]
        if not indices and plan.stages["evaluate"].action == "run" and plan.evaluation.speed:
            indices = list(range(len(prompts)))[: plan.concurrency]  # answered again, only to be timed
        observer.doing(f"generating, with {len(rows):,} of {len(prompts):,} kept" if rows else "generating")
        observer.progress(len(rows), len(prompts))

        builder = RequestBuilder.for_plan(plan)
        reuse_prefix = plan.run_reuses_prefixes
        requests = (replace(builder.request(prompts[i], plan.generation), reuse_prefix=reuse_prefix) for i in indices)
        timings = Timings()
        started = time.perf_counter()
        for position, answer in ranks.answers(requests):
            index = indices[position]
            if index not in rows:
                row = make_completion(index, prompts[index], answer)
                rows.append(builder.separate_json(prompts[index], plan.generation, row))
            timings.add(len(prompts[index].token_ids), answer)
            observer.progress(len(rows), len(prompts))
        timings.seconds = time.perf_counter() - started
    return timings


def evaluate(journal: Journal, ranks: Ranks, stop_ranks: Callable[[], None], timings: Timings) -> None:
    """Runs the checks, puts their metrics and verdicts in the journal, and records the probes.

    The engine is measured first. If a check needs the reference model, `stop_ranks` is called before that is loaded.
    """
    plan = journal.plan
    observer = journal.observer
    checks = planned_checks(plan.evaluation)
    with journal.folder.scratch() as scratch:
        run = CheckRunContext(
            plan=plan,
            ranks=ranks,
            folder=journal.folder,
            scratch=scratch,
            timings=timings,
            report_status=observer.doing,
            report_progress=observer.progress,
        )
        for check in checks:
            check.measure_speed(run)
        run.metrics |= journal.metrics
        for check in checks:
            check.measure(run)
        _record_probes(journal, ranks)
        if run.reference_jobs:
            stop_ranks()
            _run_reference_jobs(journal, run, scratch)

    journal.checks = [verdict for check in checks for verdict in check.judge(run)]
    if run.num_non_finite:  # a task would otherwise report the accuracy of always picking the first choice
        run.metrics["non_finite_scores"] = run.num_non_finite
        journal.checks.append(Verdict("non_finite_scores", "<=", 0, passed=False))
    journal.metrics = run.metrics


def make_completion(index: int, prompt: Prompt, answer: GenerateOutput) -> Completion:
    """Returns the row of generations.jsonl for a prompt and its answer."""
    return Completion(
        index=index,
        prompt=prompt.content,
        prompt_token_ids=prompt.token_ids,
        token_ids=answer.token_ids,
        text=answer.text,
        finish_reason=answer.finish_reason,
        dropped_tokens=prompt.dropped_tokens,
        system=prompt.system,
        chat_template_kwargs=prompt.template_args,
        id=prompt.label.id,
        expected=prompt.label.expected,
    )


@contextmanager
def _leased_and_recorded(journal: Journal) -> Iterator[None]:
    """Protects the plan's artifacts from pruning during the block, and writes result.json if the block raises."""
    try:
        with hold_leases(artifact_paths(journal.plan)):
            yield
    except BaseException as error:
        with suppress(OSError):  # a full disk must not hide the first error
            journal.close(error)
        raise


def _make_artifacts(journal: Journal) -> None:
    """Removes what killed builds left in the cache, runs convert and build, and records the engine's size."""
    remove_unfinished_builds(Path(journal.plan.cache_dir))
    _run_cached_stage(journal, "convert", convert)
    _run_cached_stage(journal, "build", build)

    engine_path = journal.plan.stages["build"].path
    if engine_path and Path(engine_path).is_dir():
        engine_dir = Path(engine_path)
        runtime_cache_bytes = sum(map(folder_size, engine_dir.glob(f"*{RUNTIME_CACHE_SUFFIX}")))
        journal.metrics[ENGINE_SIZE.name] = (folder_size(engine_dir) - runtime_cache_bytes) / MIB


def _run_cached_stage(journal: Journal, stage: Stage, make: Callable[[Plan, Observer], bool]) -> None:
    """Calls `make` for the model and for any draft that lacks this stage's artifact, and records it as one stage.

    A skipped stage that has no artifact is not recorded.
    """
    plans = journal.plan.builds
    is_skipped = all(plan.stages[stage].action == "skip" for plan in plans)
    if is_skipped and not journal.plan.stages[stage].path:
        return
    with journal.stage(stage) as outcome:
        made = [make(plan, journal.observer) for plan in plans if plan.stages[stage].action == "build"]
        if not any(made):
            outcome.status = "skipped" if is_skipped else "cached"


def _start_ranks(journal: Journal, running: ExitStack, on_loss: Callable[[Failed], None] | None = None) -> Ranks:
    """Fetches or compiles what the backend needs, checks the hosts, and returns the started ranks.

    They stop when `running` closes. `on_loss` is called if a replica fails and the others go on.
    """
    plan = journal.plan
    report_status = journal.observer.doing
    get_backend(plan.engine.backend).runner.prepare(plan, report_status, journal.observer.progress)
    report_status(f"starting {pluralize(plan.total_ranks, 'rank')}")
    check_hosts(plan.launch, _engine_manifests(plan) | {journal.folder.plan_file: "the record"})
    ranks = running.enter_context(Ranks(plan, journal.folder, on_loss, report_status))
    journal.world_size = ranks.world_size
    if ranks.kv_cache_tokens:
        journal.metrics[KV_CACHE_TOKENS.name] = ranks.kv_cache_tokens
        if plan.kv_capacity_tokens:
            journal.metrics[KV_CACHE_FORECAST.name] = plan.kv_capacity_tokens
    return ranks


def _engine_manifests(plan: Plan) -> dict[Path, str]:
    """Returns a name for messages, by path, for the manifests of the engine and any draft that have been built.

    Every host must be able to read these files.
    """
    manifests = {}
    for build_plan, name in zip(plan.builds, ("the engine", "the draft"), strict=False):
        manifest = Path(str(build_plan.stages["build"].path)) / MANIFEST
        if manifest.exists():
            manifests[manifest] = name
    return manifests


def _record_probes(journal: Journal, ranks: Ranks) -> None:
    """Records the probes. They are the engine's last work, so that no timing, peak or token count includes them."""
    journal.observer.doing("recording the probes")
    record_probes(journal.plan, ranks, journal.folder.path)


def _run_reference_jobs(journal: Journal, run: CheckRunContext, scratch: Path) -> None:
    """Has the reference model answer all the checks' queries at once, and hands each check its own outputs."""
    all_queries = [query for queries, _ in run.reference_jobs for query in queries]
    log = journal.folder.logs / "reference.log"
    with reference_outputs(journal.plan, all_queries, scratch, log, journal.observer.doing) as files:
        for queries, on_outputs in run.reference_jobs:
            on_outputs([files.pop(0) for _ in queries])
