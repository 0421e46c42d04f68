"""Prints a plan: first its answer (whether it fits, its speed, what each stage will do), then the details."""

import shlex
from itertools import cycle, islice

from msgspec.structs import replace

from pipeline.backends import get_backend, kv_pool_of
from pipeline.cli.forecast_view import show_forecast_basis, show_sizing, show_speed
from pipeline.cli.terminal import Terminal
from pipeline.evaluation.checks import planned_checks
from pipeline.launch.slurm import resource_options
from pipeline.models.sizes import model_sizes
from pipeline.planning.fit import largest_limits, required_bytes
from pipeline.spec.artifacts import RANDOM_WEIGHTS, CheckpointSpec, Limits, Source
from pipeline.spec.model import Shard, Span
from pipeline.spec.plan import Plan, Speculation, Stage, StagePlan
from pipeline.text import format_bytes, pluralize, short_path

_MAX_RANK_ROWS = 8


def show_plan(terminal: Terminal, plan: Plan) -> None:
    """Prints the whole plan."""
    terminal.heading(f"Plan: {_describe_fit(plan)}")
    show_sizing(terminal, plan)
    show_speed(terminal, plan)
    for stage in plan.stages:
        if is_requested(plan, stage):
            terminal.field(stage, _describe_stage(plan, stage))
    _show_warnings(terminal, plan)

    terminal.print()
    show_model(terminal, plan.source, plan.engine.checkpoint)
    _show_engine(terminal, plan)
    _show_memory(terminal, plan)
    if plan.forecast:
        show_forecast_basis(terminal, plan.forecast)
    _show_launch(terminal, plan)


def is_requested(plan: Plan, stage: Stage) -> bool:
    """Returns whether the command goes as far as this stage."""
    return plan.stages[stage].reason != "not asked for"


def _describe_fit(plan: Plan) -> str:
    """Returns the headline: whether the engine fits, on which devices, and how much of their memory it takes."""
    device = plan.device
    used_bytes = _fullest_device_bytes(plan)
    gpus = f"{plan.total_ranks} × {device.target or device.name}"
    where = gpus if device.is_gpu else "the CPU"
    usage = format_bytes(used_bytes)
    if device.memory:
        usage += f" of {format_bytes(device.memory)}"
    if device.is_gpu and plan.total_ranks > 1:
        usage += " (per GPU)"

    if not device.memory:
        text = f"needs {usage} on {where}, whose memory is unknown"
    elif used_bytes > device.memory:
        text = f"does not fit on {where}, needing {usage}"
    else:
        text = f"fits on {where}, in {usage}"
    if plan.engine.model.has_guessed_sizes:
        text += ", by guessed sizes"
    if plan.obstacles:
        text += ". It is blocked on this machine"
    return text


def _fullest_device_bytes(plan: Plan) -> int:
    """Returns the memory taken on the fullest device. A GPU holds one rank, and a CPU all the ranks of its host."""
    largest_first = sorted((rank.memory.total for rank in plan.ranks), reverse=True)
    if plan.device.is_gpu:
        return largest_first[0]
    ranks_on_host = plan.device.ranks or len(largest_first)
    return sum(islice(cycle(largest_first), ranks_on_host))  # with replicas, a host has more ranks than `plan.ranks`


def _describe_stage(plan: Plan, stage: Stage) -> str:
    """Returns what the stage will do, or why it has nothing to do."""
    if plan.stages[stage].action != "run":
        return _describe_action(plan.stages[stage])
    if stage == "run":
        return " · ".join([*_describe_prompts(plan), *_describe_generation(plan)])
    return " · ".join(check.describe(plan.evaluation) for check in planned_checks(plan.evaluation))


def _describe_action(stage: StagePlan) -> str:
    """Returns whether a stage is cached, skipped or needed, and why."""
    if stage.action == "reuse":
        return f"cached as {stage.key}"
    label = "needed" if stage.action == "build" else "skipped"
    text = f"{label}: {stage.reason}"
    if stage.host_memory:
        text += f" · about {format_bytes(stage.host_memory)} of host memory"
    return text


def _describe_prompts(plan: Plan) -> list[str]:
    """Returns phrases for the number of prompts, their source and their length, if the plan has any prompts."""
    workload = plan.workload
    if not workload.count:
        return []
    phrases = [f"{pluralize(workload.count, 'prompt')} from {short_path(workload.origin)}"]
    if workload.longest is None:
        phrases.append("lengths unchecked")
    else:
        phrases.append(f"longest {pluralize(workload.longest, 'token')}")
    if workload.chat:
        phrases.append("chat template")
    return phrases


def _describe_generation(plan: Plan) -> list[str]:
    """Returns phrases for the length of the answers and how their tokens are chosen."""
    generation = plan.generation
    phrases = [f"up to {pluralize(generation.max_new_tokens, 'new token')}"]
    if generation.num_beams > 1:
        phrases.append(pluralize(generation.num_beams, "beam"))
    elif generation.temperature:
        phrases.append(f"sampled at temperature {generation.temperature:g}, seed {generation.seed}")
    else:
        phrases.append("greedy")
    if generation.json_schema:
        phrases.append("JSON schema")
    if plan.run_reuses_prefixes:
        phrases.append("prefix reuse")
    return phrases


def _show_warnings(terminal: Terminal, plan: Plan) -> None:
    """Prints what this machine lacks, the checks that will be skipped, and the plan's notes."""
    for obstacle in plan.obstacles:
        terminal.field("blocked", f"Before {obstacle.stage} on this machine: {obstacle.problem}", "yellow")
    if is_requested(plan, "evaluate"):
        for check, reason in plan.evaluation.skipped.items():
            terminal.field("skipped", f"{check}: {reason}", "yellow")
    for note in plan.notes:
        terminal.field("note", note, "yellow")


def show_model(terminal: Terminal, source: Source, checkpoint: CheckpointSpec) -> None:
    """Prints the model's name, family and size, and its adapter if it has one."""
    model = checkpoint.model
    name = short_path(source.name)
    if source.revision:
        name += f" @ {source.revision[:7]}"
    phrases = [
        name,
        f"{model.family} {model.variant}".strip(),
        f"{_abbreviate(model_sizes(model).total_weights)} parameters",
    ]
    if model.experts:
        active = _abbreviate(model_sizes(model).active_weights)
        phrases.append(f"{active} active ({model.experts.chosen} of {model.experts.count} experts)")
    if model.has_guessed_sizes:
        phrases.append("GUESSED SIZES")
    if checkpoint.weights == RANDOM_WEIGHTS:
        phrases.append("RANDOM WEIGHTS")
    terminal.field("model", " · ".join(phrases))
    if source.adapter:
        terminal.field("adapter", short_path(source.adapter))


def _abbreviate(number: int) -> str:
    """Returns a count to three figures, such as "6.74B" or "135M"."""
    rounded = float(f"{number:.3g}")  # first, since rounding may reach the next unit
    if rounded >= 1e12:
        return f"{rounded / 1e12:g}T"
    if rounded >= 1e9:
        return f"{rounded / 1e9:g}B"
    if rounded >= 1e6:
        return f"{rounded / 1e6:g}M"
    return f"{rounded / 1e3:g}K"


def _show_engine(terminal: Terminal, plan: Plan) -> None:
    """Prints the backend, dtype, layout and limits, and any speculation."""
    engine = plan.engine
    precisions = model_sizes(engine.model).published_precisions or [engine.precision]
    phrases = [engine.backend, " and ".join(precisions)]
    weight_dtype = get_backend(engine.backend).weight_dtype(engine)
    if engine.precision == "float32" and weight_dtype != "float32":
        phrases.append(f"weights kept in {weight_dtype}")
    if engine.kv_cache == "fp8":
        phrases.append("fp8 KV cache")
    phrases.append(describe_layout(engine.checkpoint, plan.replicas))
    if plan.launch.share_cores:
        phrases.append("sharing each host's cores")
    else:
        phrases.append(f"{pluralize(plan.launch.threads, 'thread')} each")
    terminal.field("engine", " · ".join(phrases))
    terminal.field("limits", describe_limits(engine.limits))
    if plan.speculation:
        _show_speculation(terminal, plan.speculation)


def describe_layout(checkpoint: CheckpointSpec, replicas: int = 1) -> str:
    """Returns the parallel degrees and their product, such as "tp 2 × pp 1 = 2 ranks"."""
    layout = checkpoint.parallel
    degrees = f"tp {layout.tp} × pp {layout.pp}"
    if replicas > 1:
        degrees += f" × dp {replicas}"
    description = f"{degrees} = {pluralize(layout.world_size * replicas, 'rank')}"
    if layout.ep > 1:
        description += f", with ep {layout.ep}"
    return description


def describe_limits(limits: Limits) -> str:
    """Returns an engine's four limits on one line."""
    return (
        f"batch {limits.max_batch_size:,} · input {limits.max_input_len:,} · "
        f"sequence {limits.max_seq_len:,} · beams {limits.max_beam_width}"
    )


def _show_speculation(terminal: Terminal, speculation: Speculation) -> None:
    """Prints how draft tokens are proposed, and whether the draft's engine is cached."""
    text = f"up to {speculation.max_guesses} in a step, by n-grams"
    draft = speculation.draft
    if draft:
        model = "the same model" if draft.shares_cache else short_path(draft.source.name)
        text += f" and a draft: {model} in {draft.engine.precision}, which the ranks' memory includes"
        if draft.stages["build"].reason != "not asked for":
            text += f"\nthe draft's engine: {_describe_action(draft.stages['build'])}"
    terminal.field("guesses", text)


def _show_memory(terminal: Terminal, plan: Plan) -> None:
    """Prints the ranks' memory by use, then the size of a paged KV cache or a GPU's headroom for larger limits."""
    rows = [_rank_sizes(plan, index) for index in range(len(plan.ranks))]
    if len(set(rows)) == 1:
        weights, kv_cache, workspace, _ = rows[0]
        text = f"weights {weights} · KV cache {kv_cache} · workspace {workspace}"
        terminal.field("memory", text if plan.total_ranks == 1 else f"{text}, on each rank")
    else:
        terminal.field("memory", "by rank:")
        _show_rank_table(terminal, plan, rows)

    pool = kv_pool_of(plan.engine)
    if plan.kv_cache_tokens and pool:
        tokens = pluralize(plan.kv_cache_tokens, "token")
        requests = pluralize(plan.kv_cache_tokens // pool.least, "request")
        terminal.field("KV cache", f"{tokens} in blocks of {pool.block_size} · holds {requests} of full length")
    elif plan.kv_capacity_tokens:
        requests = pluralize(plan.kv_capacity_tokens // plan.engine.limits.max_seq_len, "request")
        size = f"about {plan.kv_capacity_tokens:,} tokens, in the rest of the GPU"
        terminal.field("KV cache", f"{size} · holds {requests} of full length")
    if plan.device.is_gpu and plan.device.memory and not get_backend(plan.engine.backend).runner.is_paged:
        draft_bytes = _fullest_device_bytes(plan) - required_bytes(plan.engine, plan.device)
        batch, length = largest_limits(plan.engine, replace(plan.device, memory=plan.device.memory - draft_bytes))
        room = f"up to batch {batch:,} at this sequence length, or sequence {length:,} at this batch"
        terminal.field("headroom", room)


def _rank_sizes(plan: Plan, rank: int) -> tuple[str, ...]:
    """Returns a rank's weights, KV cache, workspace and total, formatted."""
    memory = plan.ranks[rank].memory
    return tuple(map(format_bytes, (memory.weights, memory.kv_cache, memory.workspace, memory.total)))


def _show_rank_table(terminal: Terminal, plan: Plan, sizes: list[tuple[str, ...]]) -> None:
    """Prints each rank's layers and heads beside its sizes. In a long table, a stage's equal ranks share a row."""
    groups: list[tuple[list[Shard], tuple[str, ...]]] = []
    for rank, rank_sizes in zip(plan.ranks, sizes, strict=True):
        is_like_previous = groups and groups[-1][1] == rank_sizes and groups[-1][0][0].layers == rank.shard.layers
        if is_like_previous and len(sizes) > _MAX_RANK_ROWS:
            groups[-1][0].append(rank.shard)
        else:
            groups.append(([rank.shard], rank_sizes))

    rows = []
    for shards, rank_sizes in groups:
        first = shards[0]
        last = shards[-1]
        spans = (Span(first.rank, last.rank + 1), first.layers, Span(first.heads.start, last.heads.stop))
        rows.append((*map(_format_span, spans), *rank_sizes))
    terminal.table(("rank", "layers", "heads", "weights", "KV cache", "workspace", "total"), rows)


def _format_span(span: Span) -> str:
    """Returns the first and last index, such as "0-15"."""
    return f"{span.start}-{span.stop - 1}" if len(span) > 1 else str(span.start)


def _show_launch(terminal: Terminal, plan: Plan) -> None:
    """Prints where the ranks go and the commands that start them. One rank on this machine needs no mention."""
    launch = plan.launch
    if plan.replicas > 1:
        terminal.field("replicas", "\n".join(_describe_replicas(plan)))
    if launch.job and launch.job.allocation:
        terminal.field("job", f"a step of allocation {launch.job.allocation}")
    elif launch.job:
        terminal.field(
            "job", shlex.join(["sbatch", *resource_options(plan, launch.job), *launch.job.options]), wrap=False
        )
    if launch.hosts:
        terminal.field("hosts", " · ".join(f"{pluralize(host.ranks, 'rank')} on {host.name}" for host in launch.hosts))
    if plan.total_ranks > 1 or launch.job or launch.hosts or plan.commands:
        terminal.field("launch", shlex.join(map(short_path, launch.command)), wrap=False)
    for label, command in plan.commands.items():
        terminal.field(label, command, wrap=False)


def _describe_replicas(plan: Plan) -> list[str]:
    """Returns a line for the replicas as a whole, then one for each whose GPUs or hosts are known."""
    lines = [
        f"{plan.replicas}, each of {pluralize(plan.world_size, 'rank')}; {plan.concurrency:,} requests run at once"
    ]
    for number, replica in enumerate(plan.launch.replicas):
        places = []
        if replica.devices:
            places.append(f"GPU {', '.join(map(str, replica.devices))}")
        if replica.hosts:
            places.append(" and ".join(host.name for host in replica.hosts))
        if places:
            lines.append(f"{number} on {' of '.join(places)}")
    return lines
