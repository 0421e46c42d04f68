"""Plans, and the artifacts that `pipeline inspect` is given, laid out for reading."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from pipeline.backends import backend, read_foreign
from pipeline.cli.commands import Call
from pipeline.cli.forecast_view import show_forecast
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused
from pipeline.evaluation.checks import planned_checks
from pipeline.launch.slurm import resources
from pipeline.models.parts import parameters
from pipeline.planning.given_engine import not_an_artifact
from pipeline.planning.memory import largest_limits, needed
from pipeline.spec.artifacts import RANDOM_WEIGHTS, CheckpointSpec, EngineSpec, Limits, Manifest, Source
from pipeline.spec.hardware import Device
from pipeline.spec.model import Span
from pipeline.spec.plan import Plan, Speculation, Stage
from pipeline.store.cache import MANIFEST, DamagedArtifact, decode_inputs, verify_artifact
from pipeline.store.files import absolute, to_json
from pipeline.text import format_bytes, pluralize, short_path


def show_plan(terminal: Terminal, plan: Plan) -> None:
    engine = plan.engine
    terminal.heading("Plan")
    _show_model(terminal, plan.source, engine.checkpoint)
    cache = " · fp8 KV cache" * (engine.kv_cache == "fp8")
    terminal.field("engine", f"{engine.backend} · {engine.precision}{cache} · {_device(plan.device)}")
    terminal.field("limits", _limits(engine.limits))
    if plan.speculation:
        terminal.field("guesses", "\n".join(_speculation(plan, plan.speculation)))
    if plan.workload.count:
        terminal.field("prompts", _workload(plan))
    threads = (
        "sharing each host's cores" if plan.launch.share_cores else f"{pluralize(plan.launch.threads, 'thread')} each"
    )
    terminal.field("ranks", f"{_layout(engine.checkpoint, plan.replicas)} · {threads}")
    terminal.table(
        ("rank", "layers", "heads", "weights", "KV cache", "workspace", "total"),
        (
            (
                str(rank.shard.rank),
                _span(rank.shard.layers),
                _span(rank.shard.heads),
                *map(
                    format_bytes, (rank.memory.weights, rank.memory.kv_cache, rank.memory.workspace, rank.memory.total)
                ),
            )
            for rank in plan.ranks
        ),
    )
    if plan.kv_cache_tokens:
        terminal.field("KV cache", _kv_pool(plan, plan.kv_cache_tokens))
    if plan.replicas > 1:
        terminal.field("replicas", "\n".join(_replicas(plan)))
    if plan.device.is_gpu and plan.device.memory and not backend(engine.backend).paged:
        draft = max(rank.memory.total for rank in plan.ranks) - needed(engine, plan.device)
        batch, length = largest_limits(engine, replace(plan.device, memory=plan.device.memory - draft))
        terminal.field("fits", f"up to batch {batch:,} at this sequence length, or sequence {length:,} at this batch")
    show_forecast(terminal, plan)
    if job := plan.launch.job:
        asked = shlex.join(["sbatch", *resources(plan, job), *job.options])
        terminal.field("job", f"a step of allocation {job.allocation}" if job.allocation else asked, wrap=False)
    if plan.launch.hosts:
        terminal.field(
            "hosts", " · ".join(f"{pluralize(host.ranks, 'rank')} on {host.name}" for host in plan.launch.hosts)
        )
    terminal.field("launch", shlex.join(map(short_path, plan.launch.command)), wrap=False)
    for label, command in plan.commands.items():
        terminal.field(label, command, wrap=False)
    for stage in plan.stages:
        if plan.stages[stage].reason != "not asked for":
            terminal.field(stage, _intent(plan, stage))
    if plan.stages["evaluate"].reason != "not asked for":
        for check, reason in plan.evaluation.skipped.items():
            terminal.field("skipped", f"{check}: {reason}", "yellow")
    for note in plan.notes:
        terminal.field("note", note, "yellow")
    for obstacle in plan.obstacles:
        terminal.field("blocked", f"Before {obstacle.stage} on this machine: {obstacle.problem}", "yellow")


def _kv_pool(plan: Plan, tokens: int) -> str:
    pool = backend(plan.engine.backend).kv_pool(plan.engine)
    assert pool, "only a paged cache has a size in tokens"
    held = pluralize(tokens // pool.least, "request")
    return f"{pluralize(tokens, 'token')} in blocks of {pool.block_size} · holds {held} of full length"


def _speculation(plan: Plan, speculation: Speculation) -> Iterator[str]:
    most = f"up to {speculation.max_guesses} in a step, by n-grams"
    if not (draft := speculation.draft):
        yield most
        return
    model = "the same model" if draft.shares_cache else short_path(draft.source.name)
    yield f"{most} and a draft: {model} in {draft.engine.precision}, which the ranks' memory includes"
    if draft.stages["build"].reason != "not asked for":
        yield f"its engine: {_intent(plan.builds[-1], 'build')}"


def _show_model(terminal: Terminal, source: Source, checkpoint: CheckpointSpec) -> None:
    model = checkpoint.model
    parts = [
        short_path(source.name) + (f" @ {source.revision[:7]}" if source.revision else ""),
        f"{model.family} {model.variant}".strip(),
        f"{_rounded(parameters(model))} parameters",
    ]
    if experts := model.experts:
        parts.append(f"{_rounded(parameters(model, active=True))} active ({experts.chosen} of {experts.count} experts)")
    terminal.field("model", " · ".join(parts + ["RANDOM WEIGHTS"] * (checkpoint.weights == RANDOM_WEIGHTS)))
    if source.adapter:
        terminal.field("adapter", short_path(source.adapter))


def _rounded(number: int) -> str:
    scale, unit = next((s for s in ((1e9, "B"), (1e6, "M")) if number >= s[0]), (1e3, "K"))
    return f"{number / scale:.3g}{unit}"


def _device(device: Device) -> str:
    name = f"{device.count} × " * bool(device.count) + str(device.target or device.name)
    return f"{name} with {format_bytes(device.memory)}" if device.memory else f"{name} of unknown memory"


def _limits(limits: Limits) -> str:
    return (
        f"batch {limits.max_batch_size:,} · input {limits.max_input_len:,} · "
        f"sequence {limits.max_seq_len:,} · beams {limits.max_beam_width}"
    )


def _layout(checkpoint: CheckpointSpec, replicas: int = 1) -> str:
    layout, copies = checkpoint.parallel, f" × dp {replicas}" * (replicas > 1)
    return f"tp {layout.tp} × pp {layout.pp}{copies} = {pluralize(layout.world_size * replicas, 'rank')}"


def _replicas(plan: Plan) -> Iterator[str]:
    yield f"{plan.replicas}, each with the ranks above; {plan.concurrency:,} requests run at once"
    for number, replica in enumerate(plan.launch.replicas):
        gpus = [f"GPU {', '.join(map(str, replica.devices))}"] if replica.devices else []
        hosts = [" and ".join(host.name for host in replica.hosts)] if replica.hosts else []
        if gpus or hosts:
            yield f"{number} on {' of '.join(gpus + hosts)}"


def _span(span: Span) -> str:
    return f"{span.start}-{span.stop - 1}" if len(span) > 1 else str(span.start)


def _workload(plan: Plan) -> str:
    workload = plan.workload
    longest = "lengths unchecked" if workload.longest is None else f"longest {pluralize(workload.longest, 'token')}"
    return f"{workload.count:,} from {short_path(workload.origin)} · {longest}" + " · chat template" * workload.chat


def _intent(plan: Plan, name: Stage) -> str:
    stage, generation = plan.stages[name], plan.generation
    if stage.action != "run":
        takes = f" · about {format_bytes(stage.host_memory)} of host memory" if stage.host_memory else ""
        return f"reuse {stage.key}" if stage.action == "reuse" else f"{stage.action}, because {stage.reason}{takes}"
    if name == "run":
        how = (
            f"sampled at temperature {generation.temperature:g}, seed {generation.seed}"
            if generation.temperature
            else "greedy"
        )
        how = pluralize(generation.num_beams, "beam") if generation.num_beams > 1 else how
        return (
            f"up to {pluralize(generation.max_new_tokens, 'new token')} · {how}"
            + " · JSON schema" * bool(generation.json_schema)
            + " · prefix reuse" * plan.run_reuses_prefixes
        )
    return " · ".join(check.describe(plan.evaluation) for check in planned_checks(plan.evaluation))


def show_artifact(terminal: Terminal, manifest: Manifest, folder: Path) -> None:
    terminal.heading(f"{manifest.kind.title()} {manifest.key}")
    engine = decode_inputs(manifest, EngineSpec) if manifest.kind == "engine" else None
    if engine or manifest.kind == "checkpoint":
        checkpoint = engine.checkpoint if engine else decode_inputs(manifest, CheckpointSpec)
        _show_model(terminal, manifest.source, checkpoint)
        terminal.field("ranks", _layout(checkpoint))
        terminal.field("dtype", engine.precision if engine else checkpoint.dtype)
    if engine:
        terminal.field("limits", _limits(engine.limits))
        terminal.field("backend", " · ".join([engine.backend, *(f"{k} {v}" for k, v in engine.versions.items())]))
        if engine.target:
            terminal.field("built for", str(engine.target))
        for label, text in backend(engine.backend).details(engine).items():
            terminal.field(label, text)
    for rank, built in enumerate(manifest.measured):
        figures = {"weights": built.weights} | {f"{name} scratch": nbytes for name, nbytes in built.scratch.items()}
        told = " · ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in figures.items())
        terminal.field(f"rank {rank}", f"{told} · built in {format_bytes(built.host_memory)} of host memory")
    total = sum(stamp.size for stamp in manifest.files.values())
    terminal.field(
        "files", f"{len(manifest.files):,} · {format_bytes(total)} · all intact · made {manifest.created[:19]} UTC"
    )
    if engine:
        terminal.field("run", shlex.join(["pipeline", "run", f"engine={short_path(folder)}"]), wrap=False)


def inspect(call: Call) -> int:
    (folder,), as_json = call.expect("DIR"), call.flags.json
    path = absolute(folder)
    # A config.json from a bug report may come alone, and under any name.
    home, file = (path.parent, path.name) if path.is_file() else (path, "config.json")
    if not path.exists():
        raise Refused(f"{folder} does not exist. Give the folder of an engine or checkpoint.")
    if not (path / MANIFEST).exists():
        if not (artifact := read_foreign(home, file)):
            raise Refused(f"{folder} {not_an_artifact(path)}")
        if as_json:
            call.print_json(to_json(artifact.facts()))
        else:
            Terminal().section(artifact.section())
        return 0
    try:
        manifest = verify_artifact(path)
        if as_json:
            call.print_json(to_json(manifest))
        else:
            show_artifact(Terminal(), manifest, path)
    except DamagedArtifact as error:
        raise Refused(
            f"{folder} is not a whole engine or checkpoint: {error}. Check the path, or build it again."
        ) from None
    return 0
