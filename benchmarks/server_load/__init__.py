"""Throughput through `pipeline serve` against the offline engine, under many concurrent clients."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

import psutil
from openai import OpenAI

import pipeline
from benchmarks.server_load.vocabulary import TEMPLATE_TOKENS, write_tokenizer
from pipeline.api.engine import Engine

Json = dict[str, Any]
Record = Callable[[str, dict[str, float]], None]

# The name of each way through the server, whether it is a chat, and whether it streams.
_WAYS = (
    ("completions_stream", False, True),
    ("chat_stream", True, True),
    ("completions", False, False),
    ("chat", True, False),
)
_CLIENT_PROCESSES = 4
_SPARE_TOKENS = 256  # extra KV cache for each request, whose last block is seldom full
# Greedy decoding of random weights repeats a few tokens, which would flatter the detokenizer.
_SAMPLING = {"temperature": 1.0, "ignore_eos": True}


class Work:
    """Prompts of random words. No two are alike, so nothing is gained from cached prefixes."""

    def __init__(self, words: list[str], input_len: int) -> None:
        self._words, self._input_len = words, input_len
        self._random = random.Random(0)

    def prompt(self, added_tokens: int = 0) -> str:
        """Returns a new prompt that has `input_len` tokens once a chat template has added `added_tokens`."""
        return "".join(self._random.choices(self._words, k=self._input_len - added_tokens))

    def body(self, output_len: int, *, chat: bool, stream: bool) -> Json:
        """Returns the body of a sampled request with a new prompt, whose answer has exactly `output_len` tokens."""
        body: Json = {"max_tokens": output_len, "stream": stream, **_SAMPLING}
        if stream:
            body["stream_options"] = {"include_usage": True}
        if chat:
            return body | {"messages": [{"role": "user", "content": self.prompt(TEMPLATE_TOKENS)}]}
        return body | {"prompt": self.prompt()}


def measure_server(
    overrides: Sequence[str],
    record: Record,
    *,
    clients: int = 128,
    input_len: int = 128,
    output_len: int = 128,
    waves: int = 2,
) -> None:
    """Calls `record` with the name and the figures of each result: offline, each of _WAYS, and openai_client.

    Each client sends `waves` requests, one after another. The server and the offline engine load side by side, and then
    take turns. Raises RuntimeError if an answer is wrong.
    """
    with ExitStack() as held:
        folder = Path(held.enter_context(TemporaryDirectory()))
        limits = [f"limits.max_batch_size={clients}", f"limits.max_input_len={input_len}"]
        limits += [f"limits.max_seq_len={input_len + output_len}", f"generation.max_new_tokens={output_len}"]
        plan = pipeline.plan([*overrides, *limits])
        work = Work(write_tokenizer(folder, plan.engine.model.vocab_size), input_len)
        settings = [*overrides, *limits, f"model.tokenizer={folder}", "prompts.chat=false"]
        if plan.kv_cache_tokens:  # by default, each of the two engines would take the whole GPU
            settings.append(f"limits.kv_cache_tokens={clients * (input_len + output_len + _SPARE_TOKENS)}")

        server = held.enter_context(
            _started([sys.executable, "-m", "pipeline", "serve", "--json", "serve.port=0", *settings])
        )
        script = [sys.executable, str(Path(__file__).with_name("clients.py"))]
        generators = [held.enter_context(_started(script)) for _ in range(min(clients, _CLIENT_PROCESSES))]
        engine = held.enter_context(pipeline.load(settings))
        url = _url(server)

        _offline(engine, work, clients, output_len=2)  # a warm-up
        offline = _offline(engine, work, clients * waves, output_len)
        record("offline", {"output_tokens_per_s": offline})
        _served(url, generators, [[work.body(2, chat=True, stream=True)] for _ in range(clients)])  # a warm-up
        for name, chat, stream in _WAYS:
            bodies = [[work.body(output_len, chat=chat, stream=stream) for _ in range(waves)] for _ in range(clients)]
            cpu_before = _cpu_seconds(server)
            served = _served(url, generators, bodies)
            cpu_us = 1e6 * (_cpu_seconds(server) - cpu_before) / (clients * waves * output_len)
            figures = {"output_tokens_per_s": served, "of_offline": served / offline, "server_cpu_us_per_token": cpu_us}
            record(name, figures)
        record("openai_client", {"checks": _check_client(url, engine, work, min(output_len, 16))})


@contextmanager
def _started(command: list[str]) -> Iterator[psutil.Popen]:
    """Yields the command's process, with pipes for its input and output, and terminates it after the block."""
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


def _url(server: psutil.Popen) -> str:
    """Waits until the server is ready, and returns its address. Raises RuntimeError if the server does not start."""
    said = ""
    for line in server.stdout:
        said += line
        if line == "}\n":
            break
    if '"url"' not in said:
        raise RuntimeError(f"The server did not start. {said}")
    return json.loads(said)["url"]


def _cpu_seconds(process: psutil.Process) -> float:
    """Returns the time that the server's own threads have run, without its ranks."""
    times = process.cpu_times()
    return times.user + times.system


def _offline(engine: Engine, work: Work, requests: int, output_len: int) -> float:
    """Returns the offline engine's output tokens a second, over this many new prompts."""
    prompts = [work.prompt() for _ in range(requests)]
    started = time.perf_counter()
    answers = engine.generate(prompts, max_new_tokens=output_len, **_SAMPLING)
    return sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - started)


def _served(url: str, generators: Sequence[psutil.Popen], clients: list[list[Json]]) -> float:
    """Returns the server's output tokens a second. `clients` has the bodies that each client sends.

    Raises RuntimeError if a client fails, or if an answer has the wrong length.
    """
    address, example = urlsplit(url), clients[0][0]
    path = "/v1/chat/completions" if "messages" in example else "/v1/completions"
    target = {"host": address.hostname, "port": address.port, "path": path}
    jobs = [json.dumps(target | {"clients": clients[n :: len(generators)]}) for n in range(len(generators))]
    for generator, job in zip(generators, jobs, strict=True):
        print(job, file=generator.stdin, flush=True)
    lines = [generator.stdout.readline() for generator in generators]
    if not all(lines):
        raise RuntimeError("A client failed. Its error is above.")
    results = [json.loads(line) for line in lines]
    tokens = [count for result in results for count in result["tokens"]]
    if tokens != [example["max_tokens"]] * sum(map(len, clients)):
        raise RuntimeError(f"Answers should have {example['max_tokens']} tokens, and have {sorted(set(tokens))}.")
    return sum(tokens) / (max(result["ended"] for result in results) - min(result["started"] for result in results))


def _check_client(url: str, engine: Engine, work: Work, output_len: int) -> int:
    """Checks that the `openai` client gets the offline engine's greedy answers. Returns the number of checks.

    Raises RuntimeError if an answer differs.
    """
    asked = {"model": "any", "max_tokens": output_len, "temperature": 0}
    prompt, messages = work.prompt(), [{"role": "user", "content": work.prompt(TEMPLATE_TOKENS)}]
    chat_ids = engine.tokenizer.encode(f"<|user|>{messages[0]['content']}<|assistant|>")
    # Each is alone in its batch and reuses no prefix, so that both engines round alike.
    (completion,) = engine.generate([prompt], max_new_tokens=output_len, temperature=0, ignore_eos=True)
    (chat,) = engine.generate([chat_ids], max_new_tokens=output_len, temperature=0, ignore_eos=True)

    def ask(route: Any, salt: str, **fields: Any) -> Any:
        """Returns the route's response or stream. A new `salt` stops the request from reusing a cached prefix."""
        return route.create(**asked, **fields, extra_body={"ignore_eos": True, "cache_salt": salt})

    with OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        texts, chats = client.completions, client.chat.completions
        pairs = {
            "completion": (ask(texts, "a", prompt=prompt).choices[0].text, completion.text),
            "streamed completion": (
                "".join(chunk.choices[0].text for chunk in ask(texts, "b", prompt=prompt, stream=True)),
                completion.text,
            ),
            "chat": (ask(chats, "c", messages=messages).choices[0].message.content, chat.text),
            "streamed chat": (
                "".join(chunk.choices[0].delta.content for chunk in ask(chats, "d", messages=messages, stream=True)),
                chat.text,
            ),
        }
    for name, (served, offline) in pairs.items():
        if served != offline:
            raise RuntimeError(f"The openai client's {name} is {served!r}, and the offline engine's is {offline!r}.")
    return len(pairs)
