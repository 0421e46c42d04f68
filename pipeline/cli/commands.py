"""The commands. Each imports what it needs, so that help and refusals come quickly."""

import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import cast

from pipeline.cli import mistakes
from pipeline.cli.terminal import Terminal
from pipeline.errors import Refused

EXIT_CODES = {
    "ok": 0,
    "unchecked": 0,
    "submitted": 0,
    "failed": 1,
    "refused": 2,
    "below_threshold": 3,
    "interrupted": 130,
}

_HELP = """\
Converts, builds, runs and evaluates a language model engine from one config.

  pipeline [OVERRIDE...]           all four stages
  pipeline plan                    resolve and check everything; fetch no weights
  pipeline convert|build|run|evaluate
                                   everything up to and including that stage
  pipeline -m a=1,2 b=x,y          every combination, compared; also with plan or a stage
  pipeline runs [name=X tags.K=V]  list the runs, newest first
  pipeline report DIR...           compare any runs and sweeps
  pipeline resume DIR              continue an interrupted run or sweep
  pipeline replay RUN              repeat a run from its record
  pipeline import SCRIPT|COMMAND   print a recipe for old trtllm-build, run.py or vllm commands, and their mismatches
  pipeline cache list|prune        prune takes --older-than 30d, --max-size 20GiB, --dry-run
  pipeline completion bash|zsh     print the script for tab completion
  pipeline serve [RUN|SWEEP]       serve the engine: exactly that of the run, or of the sweep's best point
  pipeline export [RUN|SWEEP]      write a folder that serves it elsewhere, with a Dockerfile and kubernetes.yaml
  pipeline verify RUN|SWEEP URL    check that an OpenAI-style endpoint answers as the run did, and time it
  pipeline install-triton          install a private Triton for the CPU, for serve=triton
  pipeline inspect DIR             show what an engine or checkpoint was made from
  pipeline doctor                  show this machine's GPUs, MPI and libraries, and what each backend lacks
  pipeline doctor --deep           also run a tiny model on each backend and layout, and write a report

Overrides pick a preset (parallel=tp2) or set a key (generation.num_beams=2):

{groups}

  model=org/name, model=./folder   any supported model, from the hub or from disk
  prompts.text=..., prompts.file=...
  name=..., tags.team=...          what `pipeline runs` finds the run by
  select.max.ttft_p90_ms=200       a bound on the best of a sweep; also select.min, select.objective

Flags, anywhere on the line:

  --json                           print the plan, result, manifest or settings as JSON
  --fail-fast                      stop a sweep at the first point that goes wrong
  --cfg job|hydra|all [-p KEY]     print the settings and stop; --resolve fills in your own ${{...}} too
  --info [TOPIC]                   show which files are composed, and Hydra's plugins
  --config-dir, --config-path DIR  more presets; ./conf and ./recipes are always read
  --config-name NAME               another root than config.yaml
  --version, --help

Exit codes: 0 done, 1 a stage failed, 2 refused, 3 below a threshold or not verified, 130 interrupted.
"""


@dataclass(frozen=True)
class Call:
    name: str
    operands: list[str]
    overrides: list[str]
    flags: Namespace
    argv: list[str]

    def expect(self, *names: str) -> list[str]:
        if extra := self.operands[len(names) :]:
            raise Refused(mistakes.not_an_override(extra[0], self.flags.config_dirs))
        if len(self.operands) < len(names):
            raise Refused(f"`pipeline {self.name}` needs more. Try `pipeline {self.name} {' '.join(names)}`.")
        return self.operands

    @cached_property
    def terminal(self) -> Terminal:
        """Standard output is kept for the JSON, where that is asked for."""
        return Terminal(stderr=self.flags.json)

    def print_json(self, document: bytes) -> None:
        if self.flags.json:
            sys.stdout.buffer.write(document)
            sys.stdout.buffer.flush()


def show_help(call: Call) -> int:
    from pipeline.config.locations import Locations
    from pipeline.config.schema import GROUPS

    locations = Locations(call.flags.config_dirs)
    names = (*GROUPS, "recipe", *locations.own_groups())
    groups = (f"  {group + '= ':10}{', '.join(locations.options(group))}" for group in names)
    Terminal().lines(_HELP.format(groups="\n".join(groups)).rstrip())
    return 0


def show_config(call: Call) -> int:
    from pipeline.config.compose import dumped
    from pipeline.config.showing import config_tree, print_info, selected
    from pipeline.store.files import to_json

    flags = call.flags
    if call.operands and call.name in ("replay", "resume", "serve", "export", "verify"):
        raise Refused("--cfg and --info do not read a record. A run's settings are in its config.yaml.")
    if COMMANDS[call.name] in (_plan, _stages):
        call.expect()
    if flags.info:
        print_info(flags.info, call.overrides, flags.config_dirs)
        if flags.info not in ("all", "config"):
            return 0
        print("\nConfig\n******", flush=True)
    what = flags.cfg or "job"
    tree, config = config_tree(call.overrides, flags.config_dirs, what, resolve=flags.resolve, as_recipe=not flags.json)
    shown = selected(tree, flags.package) if flags.package else tree
    for note in config.notes:
        Terminal(stderr=True).lines(note, "yellow")
    sys.stdout.buffer.write(to_json(shown) if flags.json else dumped(shown).encode())  # UTF-8, whatever the locale
    return 0


def _plan(call: Call) -> int:
    from pipeline import api
    from pipeline.cli.forecast_view import show_check
    from pipeline.cli.plan_view import show_plan
    from pipeline.store.records import plan_json

    call.expect()
    plan = api.plan(call.overrides, config_dirs=call.flags.config_dirs)
    if call.flags.json:
        sys.stdout.buffer.write(plan_json(plan))
    else:
        show_plan(call.terminal, plan)
        show_check(call.terminal, plan, call.flags.config_dirs)
    return 0


def _stages(call: Call) -> int:
    from pipeline import api
    from pipeline.cli.run_view import StageDisplay, show_run
    from pipeline.spec.plan import Stage
    from pipeline.store.files import to_json

    call.expect()
    run = api.run(
        call.overrides,
        until=cast(Stage, call.name),
        config_dirs=call.flags.config_dirs,
        observer=StageDisplay(call.terminal),
        command=call.argv,
    )
    show_run(call.terminal, run)
    call.print_json(to_json(run.result))
    return EXIT_CODES[run.status]


def _lazily(module: str, function: str) -> Callable[[Call], int]:
    return lambda call: getattr(import_module(f"pipeline.cli.{module}"), function)(call)


COMMANDS: dict[str, Callable[[Call], int]] = {
    "plan": _plan,
    **dict.fromkeys(("convert", "build", "run", "evaluate"), _stages),
    **{name: _lazily("records", name) for name in ("replay", "resume", "report")},
    **{name: _lazily(name, name) for name in ("cache", "completion", "doctor", "runs")},
    **{name: _lazily("serving", name.replace("-", "_")) for name in ("serve", "export", "install-triton")},
    "verify": _lazily("verifying", "verify"),
    "import": _lazily("importing", "misplaced"),
    "inspect": _lazily("plan_view", "inspect"),
}
