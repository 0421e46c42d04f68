"""The rows of the table. A case is one piece of work, with a call for each interface that can do it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pipeline
from benchmarks.interfaces.fixtures import NEW_TOKENS, Fixtures, quiet_server, run_command
from benchmarks.serving import CHAT, COMPLETIONS, RESPONSES, Json, encoded
from pipeline.api.replay import replay, resume
from pipeline.api.sweep_plan import plan_sweep
from pipeline.api.sweeps import report, sweep
from pipeline.store.runs import StoredRun

Call = Callable[[], object]
Calls = dict[str, Call]  # by the name of the interface: a Python function, a command line or a route


class Case(NamedTuple):
    """Work to time. `prepare` makes new inputs of a size, and returns the calls that use them."""

    name: str
    prepare: Callable[[Fixtures, int], Calls]
    size: int  # of the small input, or 0 if no input can grow
    unit: str


CASES: list[Case] = []


def case(size: int = 0, unit: str = "") -> Callable[[Callable[[Fixtures, int], Calls]], None]:
    """Returns a decorator that adds its function to CASES."""
    return lambda prepare: CASES.append(Case(prepare.__name__, prepare, size, unit))


def command(*words: object) -> Call:
    """Returns a call that runs `pipeline` with these arguments."""
    return partial(run_command, *words)


def request(fixtures: Fixtures, path: str, body: Json | None = None) -> Call:
    """Returns a call that sends one request on a new connection, and reads the whole response."""
    server = fixtures.server
    data = encoded(body) if body else None

    def send() -> None:
        status, answer = server.read(path, data)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer.decode()}")

    return send


def generation_request(fixtures: Fixtures, path: str, new_tokens: int = NEW_TOKENS, **fields: object) -> Call:
    """Returns a call that asks a route for exactly this many tokens."""
    length_field = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return request(fixtures, path, {length_field: new_tokens, "ignore_eos": True, **fields})


@case()
def fixed_commands(fixtures: Fixtures, _: int) -> Calls:
    return {
        "pipeline --help": command("--help"),
        "pipeline completion": command("completion", "bash"),
        "pipeline --complete": command("--complete=pipeline run model="),
        "pipeline doctor": command("doctor"),
        "pipeline evaluate, all default checks on a new model": command(
            "evaluate", *fixtures.settings(model=fixtures.inputs.model(1))
        ),
    }


@case(100, "prompts")
def plan(fixtures: Fixtures, size: int) -> Calls:
    return {
        "plan": partial(pipeline.plan, fixtures.labelled(size)),
        "pipeline plan": command("plan", *fixtures.labelled(size)),
    }


@case(1, "point")
def plan_points(fixtures: Fixtures, size: int) -> Calls:
    return {
        "plan_sweep": partial(plan_sweep, fixtures.grid(size)),
        "pipeline plan -m": command("plan", "-m", *fixtures.grid(size)),
    }


@case(1, "MB of weights")
def convert(fixtures: Fixtures, size: int) -> Calls:
    return {"pipeline convert": command("convert", *fixtures.settings(model=fixtures.inputs.model(size)))}


@case(1, "MB of weights")
def build(fixtures: Fixtures, size: int) -> Calls:
    settings = fixtures.settings("dtype=int8", model=fixtures.inputs.model(size))
    return {"pipeline build dtype=int8": command("build", *settings)}


@case(1, "point")
def build_points(fixtures: Fixtures, size: int) -> Calls:
    return {
        "sweep, until the build": partial(sweep, fixtures.grid(size), until="build"),
        "pipeline build -m": command("build", "-m", *fixtures.grid(size)),
    }


@case(10, "prompts")
def run(fixtures: Fixtures, size: int) -> Calls:
    return {
        "run, no checks": partial(pipeline.run, fixtures.labelled(size), until="run"),
        "pipeline run": command("run", *fixtures.labelled(size)),
    }


@case(10, "labelled prompts")
def evaluate(fixtures: Fixtures, size: int) -> Calls:
    return {
        "run, scores only": partial(pipeline.run, fixtures.labelled(size)),
        "pipeline evaluate, scores only": command("evaluate", *fixtures.labelled(size)),
    }


@case(10, "labelled prompts")
def replay_run(fixtures: Fixtures, size: int) -> Calls:
    folder = fixtures.stored_run(size)
    return {"replay": partial(replay, folder), "pipeline replay": command("replay", folder)}


@case(10, "labelled prompts")
def resume_run(fixtures: Fixtures, size: int) -> Calls:
    return {
        "resume": partial(resume, fixtures.interrupted_run(size)),
        "pipeline resume": command("resume", fixtures.interrupted_run(size)),
    }


@case(1, "MB of weights")
def start(fixtures: Fixtures, size: int) -> Calls:
    folder = fixtures.run_of_model(size)
    settings = fixtures.settings(model=StoredRun(folder).read_plan().settings["model.source"])

    def start_and_stop(starter: Callable, overrides: list[str]) -> None:
        with starter(overrides):
            pass

    return {
        "load": partial(start_and_stop, pipeline.load, settings),
        "pipeline serve, start and stop": partial(start_and_stop, quiet_server, settings),
    }


@case(1, "MB of weights")
def export(fixtures: Fixtures, size: int) -> Calls:
    return {"pipeline export": command("export", fixtures.run_of_model(size))}


@case(1, "MB of weights")
def inspect(fixtures: Fixtures, size: int) -> Calls:
    engine = StoredRun(fixtures.run_of_model(size)).read_result().stages["build"].path
    return {"pipeline inspect": command("inspect", engine)}


@case(10, "labelled prompts")
def verify(fixtures: Fixtures, size: int) -> Calls:
    return {"pipeline verify": command("verify", fixtures.stored_run(size), fixtures.server.url)}


@case(5, "runs")
def runs(fixtures: Fixtures, size: int) -> Calls:
    return {"pipeline runs": command("runs", f"output_dir={fixtures.output_dir(size)}")}


@case(2, "runs")
def report_runs(fixtures: Fixtures, size: int) -> Calls:
    folders = sorted(fixtures.output_dir(size).glob("runs/*"))
    return {"report": partial(report, folders), "pipeline report": command("report", *folders)}


@case(1, "engine")
def cache(fixtures: Fixtures, size: int) -> Calls:
    output_dir = f"output_dir={fixtures.built_sweep(size)}"
    return {
        "pipeline cache list": command("cache", "list", output_dir),
        "pipeline cache prune --dry-run": command("cache", "prune", "--max-size=0", "--dry-run", output_dir),
    }


@case(30, "lines")
def import_script(fixtures: Fixtures, size: int) -> Calls:
    return {"pipeline import": command("import", fixtures.inputs.script(size))}


@case(5, "prompts")
def many_prompts(fixtures: Fixtures, size: int) -> Calls:
    def prompts() -> list[list[int]]:
        return [fixtures.inputs.token_ids(32) for _ in range(size)]

    return {
        "generate": partial(fixtures.engine.generate, prompts(), ignore_eos=True),
        COMPLETIONS: generation_request(fixtures, COMPLETIONS, prompt=prompts()),
    }


@case(20, "words in")
def long_prompt(fixtures: Fixtures, size: int) -> Calls:
    text = partial(fixtures.inputs.text, size)
    return {
        "generate": partial(fixtures.engine.generate, text(), ignore_eos=True),
        COMPLETIONS: generation_request(fixtures, COMPLETIONS, prompt=text()),
    }


@case(2, "messages")
def long_chat(fixtures: Fixtures, size: int) -> Calls:
    chat = partial(fixtures.inputs.chat, size)
    return {
        "generate": partial(fixtures.engine.generate, [chat()], ignore_eos=True),
        CHAT: generation_request(fixtures, CHAT, messages=chat()),
        RESPONSES: generation_request(fixtures, RESPONSES, input=chat()),
    }


@case(10, "tokens out")
def long_answer(fixtures: Fixtures, size: int) -> Calls:
    chat = partial(fixtures.inputs.chat, 1)
    ask = partial(generation_request, fixtures, new_tokens=size)
    return {
        "generate": partial(fixtures.engine.generate, [chat()], max_new_tokens=size, ignore_eos=True),
        CHAT: ask(CHAT, messages=chat()),
        f"{CHAT}, streamed": ask(CHAT, messages=chat(), stream=True),
        f"{COMPLETIONS}, streamed": ask(COMPLETIONS, prompt=fixtures.inputs.text(10), stream=True),
        f"{RESPONSES}, streamed": ask(RESPONSES, input=chat(), stream=True),
    }


@case(1, "tool")
def many_tools(fixtures: Fixtures, size: int) -> Calls:
    def ask(tool_choice: str) -> Call:
        fields = {"messages": fixtures.inputs.chat(1), "tools": fixtures.inputs.tools(size), "tool_choice": tool_choice}
        return request(fixtures, CHAT, {"max_tokens": NEW_TOKENS, **fields})

    return {CHAT: ask("auto"), f"{CHAT}, call required": ask("required")}


@case(20, "words in")
def score(fixtures: Fixtures, size: int) -> Calls:
    text = partial(fixtures.inputs.text, size)
    echo = {"prompt": text(), "echo": True, "logprobs": 0, "max_tokens": 0}
    return {
        "score": partial(fixtures.engine.score, text()),
        f"{COMPLETIONS}, echo": request(fixtures, COMPLETIONS, echo),
    }


@case(400, "words")
def tokenize(fixtures: Fixtures, size: int) -> Calls:
    return {"/tokenize": request(fixtures, "/tokenize", {"prompt": fixtures.inputs.text(size)})}


@case(400, "tokens")
def detokenize(fixtures: Fixtures, size: int) -> Calls:
    return {"/detokenize": request(fixtures, "/detokenize", {"tokens": fixtures.inputs.token_ids(size)})}


@case()
def fixed_routes(fixtures: Fixtures, _: int) -> Calls:
    return {path: request(fixtures, path) for path in ("/v1/models", "/tokenizer_info", "/health", "/metrics")}
