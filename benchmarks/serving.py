"""What `pipeline serve` costs beside the offline engine, and how it bears schemas, large requests and a mixed load.

Throughputs that are compared take turns, so that a noisy machine slows them all alike. Trust the ratios only.
It exits 1 if a large request pauses the others, if the soak loses a request or leaves one behind, or if memory grows.
"""

import argparse
import json
import random
import select
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import jsonschema
import psutil

import pipeline
from pipeline.api.engine import Engine

Json = dict[str, Any]
PARTS = ("throughput", "schema", "pauses", "soak")
BATCH, PROMPT_TOKENS, NEW_TOKENS = 8, 16, 64
CLIENTS, SOAK_TOKENS = 64, 3
MOST_GROWTH_MIB, MOST_PAUSE_S, CLIENT_TIMEOUT_S = 8, 0.2, 2
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
TEXTS = ["Hello", "One, two,", "The sea is", "def main():", "你好", "Once upon a"]
# Fields that each make the server refuse a request.
BAD = [
    {"max_tokens": 10**6},
    {"prompt": [10**9]},
    {"num_beams": 9},
    {"temperature": -1},
    {"prompt": ""},
    {"best_of": 2},
]
# SmolLM2's own template ignores tools. This one is short, and has calls in Hermes' format.
TEMPLATE = (
    "{% for tool in tools or [] %}Tool: {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def record(**fields: Json) -> Json:
    """Returns the JSON schema of an object with exactly these fields."""
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


TEXT = {"type": "string"}
PEOPLE = {"type": "array", "minItems": 20, "items": record(name=TEXT, age={"type": "integer"}, city=TEXT, job=TEXT)}
WIDE = record(**{f"p{n}": TEXT for n in range(7500)})
ONE_TOKEN = {"prompt": "Hello", "max_tokens": 1}
SAID = {"role": "user", "content": "a b " * 8}
# The largest requests: each function returns a path, a body and the status to expect.
# Each body is just within serve.max_body_mib, or the limit on a schema or a list.
LARGEST: dict[str, Callable[[], tuple[str, Json, int]]] = {
    "/tokenize, prose": lambda: ("/tokenize", {"prompt": "The quick brown fox jumps. " * 155_000}, 200),
    "/tokenize, 4 million tokens": lambda: ("/tokenize", {"prompt": "1 " * 2_097_000}, 200),
    "/detokenize": lambda: ("/detokenize", {"tokens": [33] * 1_398_000}, 200),
    "a prompt of spaces and digits": lambda: (COMPLETIONS, {"prompt": " " * 70_000 + "1 " * 2_060_000}, 400),
    "a chat of 139,000 messages": lambda: (CHAT, {"messages": [{"role": "user", "content": "a"}] * 139_000}, 400),
    "a chat of 65,536 messages": lambda: (CHAT, {"messages": [SAID] * 2**16}, 400),
    "65,536 items of a response": lambda: (RESPONSES, {"input": [SAID] * 2**16}, 400),
    "a prompt of token ids": lambda: (COMPLETIONS, {"prompt": [33] * 1_398_000}, 400),
    "390,000 biases": lambda: (COMPLETIONS, ONE_TOKEN | {"logit_bias": dict.fromkeys(range(390_000), 1)}, 400),
    "a schema of 7,500 properties": lambda: (COMPLETIONS, ONE_TOKEN | in_format(WIDE), 200),
}


def encoded(body: Json) -> bytes:
    """Returns the body as compact JSON."""
    return json.dumps(body, separators=(",", ":")).encode()


def in_format(schema: Json) -> Json:
    """Returns the request field that asks for an answer in this JSON schema."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


class Server:
    """A client of a running `pipeline serve`, with the server's process."""

    def __init__(self, url: str, process: psutil.Process) -> None:
        self.url = url
        self.process = process
        self._address = urlsplit(url).netloc

    @contextmanager
    def sent(self, path: str, body: bytes | None = None) -> Iterator[HTTPConnection]:
        """Sends a POST of `body`, or a GET without one, and yields the connection with the response still unread."""
        with closing(HTTPConnection(self._address, timeout=600)) as connection:
            connection.request("POST" if body else "GET", path, body)
            yield connection

    def read(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Sends a request, and returns the response's status and body."""
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def choices(self, path: str, body: Json) -> list[Json] | None:
        """Returns a list of the first choice of each chunk, or of the whole answer. Returns None for status 400."""
        status, data = self.read(path, encoded({"return_token_ids": True} | body))
        lines = [line.removeprefix(b"data: ") for line in data.split(b"\n") if line not in (b"", b"data: [DONE]")]
        return None if status == 400 else [json.loads(line)["choices"][0] for line in lines]

    def tokens(self, **body: Any) -> list[int] | None:
        """Returns the token ids of a completion, which by default ignores EOS, or None if the request is refused."""
        choices = self.choices(COMPLETIONS, {"ignore_eos": True} | body)
        return None if choices is None else [token for choice in choices for token in choice["token_ids"]]

    def in_hand(self) -> float:
        """Returns the number of requests that are running or waiting, according to /metrics."""
        lines = self.read("/metrics")[1].decode().splitlines()
        return sum(
            float(line.split()[1]) for line in lines if line.startswith(("pipeline_running", "pipeline_waiting"))
        )

    def memory_mib(self) -> float:
        """Returns the resident memory of the server and its ranks."""
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / 2**20


@contextmanager
def serving(overrides: list[str], stderr: int | None = None) -> Iterator[Server]:
    """Starts `pipeline serve` on a free port, yields a Server once it is ready, and stops it after the block."""
    settings = ["serve.port=0", f"serve.client_timeout_s={CLIENT_TIMEOUT_S}", *overrides]
    command = [sys.executable, "-m", "pipeline", "serve", "--json", *settings]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=stderr) as ours:
        try:
            said = b"".join(iter(lambda: ours.stdout.readline().removeprefix(b"}\n"), b""))
            yield Server(json.loads(said + b"}")["url"], ours)
        finally:
            ours.terminate()


@contextmanager
def with_tools(overrides: list[str]) -> Iterator[list[str]]:
    """Yields the overrides with a temporary copy of the tokenizer, whose chat template supports tools."""
    files = pipeline.plan(overrides).tokenizer_files
    with TemporaryDirectory() as folder:
        for name, data in {**files, "chat_template.jinja": TEMPLATE.encode()}.items():
            (Path(folder) / name).write_bytes(data)
        yield [*overrides, f"model.tokenizer={folder}"]


def rate(work: Callable[[], list[Any]]) -> float:
    """Returns the output tokens a second of `work`, which returns the tokens of each answer."""
    time.sleep(0.5)  # the last engine's threads spin for a moment before they sleep
    started = time.perf_counter()
    return sum(map(len, work())) / (time.perf_counter() - started)


def compare(ways: dict[str, Callable[[], list[Any]]], pairs: list[tuple[str, str]], rounds: int) -> None:
    """Times the `ways` in turns. Prints each one's median rate, and the ratio of each pair of names in `pairs`."""
    rates = [{name: rate(way) for name, way in ways.items()} for _ in range(rounds)]
    for name in ways:
        print(f"{name:40}{statistics.median(each[name] for each in rates):8.1f} output tokens/s")
    for ours, peer in pairs:
        ratios = sorted(each[ours] / each[peer] for each in rates)
        print(f"{f'{ours} / {peer}':40}{statistics.median(ratios):8.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def at_once(ask: Callable[[Any], Any], prompts: list[Any]) -> list[Any]:
    """Calls `ask` for all of the prompts concurrently, and returns the results in order."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, prompts))


def throughput(server: Server, engine: Engine, rounds: int) -> None:
    """Prints the server's throughput with one client and with eight, beside that of an offline batch of eight."""
    prompts = [list(range(100 + n, 100 + n + PROMPT_TOKENS)) for n in range(BATCH)]

    def clients(count: int, new: int = NEW_TOKENS) -> list[Any]:
        """Returns the tokens of `count` concurrent streamed completions, each `new` tokens long."""
        return at_once(lambda ids: server.tokens(prompt=ids, max_tokens=new, stream=True), prompts[:count])

    def offline(new: int = NEW_TOKENS) -> list[Any]:
        """Returns the tokens of the offline engine's answers to all of the prompts."""
        return [row.token_ids for row in engine.generate(prompts, max_new_tokens=new, ignore_eos=True)]

    clients(BATCH, 4), offline(4)
    ways = {"1 client": lambda: clients(1), "8 clients": lambda: clients(BATCH), "offline batch 8": offline}
    compare(ways, [("8 clients", "1 client"), ("8 clients", "offline batch 8")], rounds)


def schema(server: Server, rounds: int) -> None:
    """Prints the server's throughput with a JSON schema and without one.

    The schema cannot end within the answer's length, so both ways decode as many tokens.
    """
    prompts = [f"Here are {20 + n} people, as JSON:" for n in range(BATCH)]

    def clients(count: int, body: Json) -> list[Any]:
        """Returns the tokens of `count` concurrent completions with these extra fields."""
        answers = at_once(lambda text: server.tokens(prompt=text, max_tokens=NEW_TOKENS, **body), prompts[:count])
        assert {len(tokens) for tokens in answers} == {NEW_TOKENS}
        return answers

    bodies = {"free": {"stream": True}, "schema": {"stream": True, "ignore_eos": False} | in_format(PEOPLE)}
    clients(1, bodies["schema"])  # a warm-up
    ways = {f"{n} × {name}": partial(clients, n, body) for n in (1, BATCH) for name, body in bodies.items()}
    compare(dict(ways), [(f"{n} × schema", f"{n} × free") for n in (1, BATCH)], rounds)


def longest_gaps(server: Server, work: Callable[[], object]) -> tuple[float, float]:
    """Runs `work`. Returns the longest wait for /health, and that between a stream's chunks, in seconds."""
    done, flowing = threading.Event(), threading.Event()

    def health() -> float:
        """Polls /health until the work is done, and returns the longest wait."""
        waits = [0.0]
        while not done.wait(0.01):
            started = time.perf_counter()
            server.read("/health")
            waits.append(time.perf_counter() - started)
        return max(waits)

    def stream() -> float:
        """Reads a stream until the work is done, and returns the longest gap. Raises if the stream ends first."""
        times = []
        with server.sent(COMPLETIONS, encoded({"prompt": "Hello", "ignore_eos": True, "stream": True})) as connection:
            for _ in connection.getresponse():
                times.append(time.perf_counter())
                flowing.set()
                if done.is_set():
                    return max(later - earlier for earlier, later in pairwise(times))
        raise RuntimeError("The stream ended before the work did. Raise limits.max_seq_len.")

    with ThreadPoolExecutor() as pool:
        watchers = pool.submit(health), pool.submit(stream)
        try:
            flowing.wait(60)
            work()
            time.sleep(0.5)  # freeing the request's memory counts too
        finally:
            done.set()
    return watchers[0].result(), watchers[1].result()


def pauses(server: Server) -> bool:
    """Prints how long each request in LARGEST holds up other clients. Returns whether all are within MOST_PAUSE_S."""

    def ask(path: str, body: bytes, status: int) -> None:
        """Sends a request, and asserts that the response has this status."""
        assert server.read(path, body)[0] == status

    before, worst = server.process.memory_info().rss, 0.0
    print(f"{'Longest pause during':40}{'/health':>8}{'stream':>8}")
    for name, make in LARGEST.items():
        path, body, status = make()
        gaps = longest_gaps(server, partial(ask, path, encoded(body), status))
        print(f"{name:40}{gaps[0]:8.3f}{gaps[1]:8.3f} s")
        worst = max(worst, *gaps)
    print(f"  the server then holds {(server.process.memory_info().rss - before) / 2**20:,.0f} MiB more")
    return worst <= MOST_PAUSE_S


class Mix:
    """The soak's requests. Each kind in SHARES is a method that sends one, and returns whether it ended well."""

    SHARES = (("whole", 24), ("streamed", 24), ("tool", 8), ("schema", 8), ("bad", 20))
    SHARES += (("left", 9), ("cut", 5), ("never_read", 2))

    def __init__(self, server: Server, engine: Engine) -> None:
        self._server, self._ids = server, [engine.tokenizer.encode(text) for text in TEXTS]
        rows = engine.generate(self._ids, max_new_tokens=SOAK_TOKENS, ignore_eos=True)
        self._expected = [list(row.token_ids) for row in rows]

    def outcome(self, number: int) -> str:
        """Sends the request that the seed `number` picks. Returns its kind, or "lost" if it did not end well."""
        rng = random.Random(number)
        (kind,) = rng.choices(*zip(*self.SHARES, strict=True))
        try:
            return kind if getattr(self, kind)(rng) else "lost"
        except (OSError, HTTPException, LookupError, TypeError, ValueError, jsonschema.ValidationError):
            return "lost"

    def whole(self, rng: random.Random, stream: bool = False) -> bool:
        """Returns whether a completion has the same tokens as the offline engine's."""
        which, length = rng.randrange(len(TEXTS)), rng.randint(1, SOAK_TOKENS)
        tokens = self._server.tokens(prompt=rng.choice([TEXTS, self._ids])[which], max_tokens=length, stream=stream)
        return tokens == self._expected[which][:length]

    def streamed(self, rng: random.Random) -> bool:
        """Returns whether a streamed completion has the same tokens as the offline engine's."""
        return self.whole(rng, stream=True)

    def tool(self, rng: random.Random) -> bool:
        """Returns whether a required tool call ends as one. Raises if its arguments do not fit their schema."""
        tools = [{"type": "function", "function": {"name": "f", "parameters": (shape := self._shape(rng))}}]
        said, end = self._chat(rng, {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False})
        arguments = "".join(call["function"]["arguments"] for each in said for call in each.get("tool_calls", ()))
        jsonschema.validate(json.loads(arguments), shape)
        return end == "tool_calls"

    def schema(self, rng: random.Random) -> bool:
        """Returns whether a chat with a JSON schema ends by itself. Raises if the answer does not fit the schema."""
        said, end = self._chat(rng, in_format(shape := self._shape(rng)))
        jsonschema.validate(json.loads("".join(each["content"] for each in said)), shape)
        return end == "stop"

    def bad(self, rng: random.Random) -> bool:
        """Returns whether an invalid request is refused."""
        return self._server.tokens(**{"prompt": rng.choice(TEXTS), "stream": True} | rng.choice(BAD)) is None

    def left(self, rng: random.Random, stream: bool = False) -> bool:
        """Hangs up on a request that would jam the batch if the server did not cancel it. Always returns True."""
        body = {"prompt": rng.choice(TEXTS), "ignore_eos": True, "stream": stream}
        with self._server.sent(COMPLETIONS, encoded(body)) as connection:
            connection.getresponse().readline() if stream else time.sleep(rng.random() / 10)
        return True

    def cut(self, rng: random.Random) -> bool:
        """Hangs up on a stream after its first line. Always returns True."""
        return self.left(rng, stream=True)

    def never_read(self, rng: random.Random) -> bool:
        """Opens a stream and never reads it. Returns whether the server cuts the connection in time.

        The stream's events repeat the metadata, which fills the sockets' buffers.
        """
        body = {"input": rng.choice(TEXTS), "ignore_eos": True, "stream": True, "metadata": {"filler": "x" * 3 * 2**20}}
        with self._server.sent(RESPONSES, encoded(body)) as connection:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            hangup = select.poll()
            hangup.register(connection.sock, select.POLLRDHUP)
            return bool(hangup.poll(30_000 * CLIENT_TIMEOUT_S))

    def _shape(self, rng: random.Random) -> Json:
        """Returns a random JSON schema. Hardly two are alike, so that a cache of grammars would show as growth."""
        return record(n={"type": "integer", "minimum": 0, "maximum": rng.randrange(1000)})

    def _chat(self, rng: random.Random, body: Json) -> tuple[list[Json], str]:
        """Sends a chat, streamed half of the time. Returns its deltas or its one message, and its finish reason."""
        asked = {"messages": [{"role": "user", "content": rng.choice(TEXTS)}], "stream": rng.random() < 0.5}
        choices = self._server.choices(CHAT, asked | body) or []
        return [choice["delta" if asked["stream"] else "message"] for choice in choices], choices[-1]["finish_reason"]


def soak(server: Server, engine: Engine, requests: int) -> bool:
    """Sends a mixed load from many clients, and prints how the requests ended.

    Returns whether no request was lost or left in the server, and memory grew by less than MOST_GROWTH_MIB.
    """
    mix, ends, memory, left_behind, started = Mix(server, engine), Counter[str](), [], 0.0, time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for quarter in range(4):
            ends.update(pool.map(mix.outcome, range(quarter, requests, 4)))
            time.sleep(1)
            left_behind += server.in_hand()
            memory.append(server.memory_mib())
    print(f"{requests:,} requests from {CLIENTS} clients in {time.perf_counter() - started:.0f} s")
    kinds = (*dict(Mix.SHARES), "lost")
    print("  " + ", ".join(f"{ends[kind]:,} {kind}" for kind in kinds) + f", {left_behind:.0f} left behind")
    print(f"  memory of the server and its ranks after each quarter: {', '.join(f'{m:,.1f}' for m in memory)} MiB")
    return not ends["lost"] and not left_behind and memory[-1] - memory[0] < MOST_GROWTH_MIB


def main() -> int:
    """Runs the chosen parts. Returns the exit code, which is 1 if the pauses or the soak missed a target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as parallel=tp2 or model=gpt2")
    parser.add_argument("--only", choices=PARTS, action="append", help="runs this part; may be repeated")
    parser.add_argument("--rounds", type=int, default=3, help="of the throughputs; 0 skips them")
    parser.add_argument("--requests", type=int, default=2000, help="in the soak; 0 skips it")
    arguments = parser.parse_args()
    parts, met = arguments.only or PARTS, True
    given = ["model=smollm2", "dtype=float32", f"limits.max_batch_size={BATCH}", *arguments.overrides]
    with with_tools(given) as overrides, pipeline.load(overrides) as engine, serving(overrides) as server:
        if "throughput" in parts and arguments.rounds:
            throughput(server, engine, arguments.rounds)
        if "schema" in parts and arguments.rounds:
            schema(server, arguments.rounds)
        if "pauses" in parts:
            met &= pauses(server)
        if "soak" in parts and arguments.requests:
            met &= soak(server, engine, arguments.requests)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
