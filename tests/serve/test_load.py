"""Many clients at once, and tokens that come faster than they go out."""

import asyncio
import json
import resource
import socket
import threading
from contextlib import ExitStack
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
import requests
from msgspec.structs import replace

from pipeline.errors import Failed
from pipeline.models import tokenizer
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.spec.work import GenerateOutput, GenerateRequest, Generation, PartialOutput
from tests import servers
from tests.hosts import wait_for
from tests.serve import scripted
from tests.serve.test_guards import pending

STREAMED = GenerateRequest((5,), Generation(), stream=True)


class Sinks(list):
    """An engine whose updates the test makes."""

    def submit(self, request, sink):
        self.append(sink)
        return len(self)

    def cancel(self, ticket):
        pass


@pytest.fixture
def service(llama):
    """Returns a service with room for any of these tests, and the sinks of the requests that it has admitted."""
    files = {name: (llama.path / name).read_bytes() for name in ("tokenizer.json", tokenizer.CONFIG)}
    engine = SimpleNamespace(limits=SimpleNamespace(max_batch_size=128))
    sinks = Sinks()
    return AsyncEngine(SimpleNamespace(engine=engine, tokenizer=tokenizer.from_files(files)), sinks, 0), sinks


def tokens_of(batch):
    return [token for piece in batch for token in piece.token_ids]


def test_a_step_wakes_the_loop_once_for_all_its_clients(service, monkeypatch):
    service, sinks = service

    def step(first_token):
        for number, sink in enumerate(sinks):
            sink(PartialOutput((first_token + number,)))

    async def two_steps():
        loop, wake_ups = asyncio.get_running_loop(), []
        wake = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *call: wake_ups.append(wake(*call)))
        with ExitStack() as held:
            clients = [held.enter_context(service.generate([STREAMED])) for _ in range(128)]
            for steps, first_token in enumerate((10, 150), 1):
                engine = threading.Thread(target=step, args=[first_token])
                engine.start()
                engine.join()
                heard = [tokens_of(await anext(client)) for client in clients]
                assert (heard, len(wake_ups)) == ([[first_token + number] for number in range(128)], steps)

    asyncio.run(two_steps())


def test_a_long_backlog_comes_in_order_and_leaves_other_clients_their_turn(service):
    service, sinks = service
    tokens, turns = tuple(range(10, 210)), []

    async def read(name, batches):
        async for batch in batches:
            turns.append((name, tokens_of(batch)))

    async def both():
        with service.generate([STREAMED]) as long, service.generate([STREAMED]) as short:
            for token in tokens[:-1]:
                sinks[0](PartialOutput((token,)))
            sinks[0](GenerateOutput(tokens, "", "length", ()))
            sinks[1](GenerateOutput((7,), "", "length", ()))
            await asyncio.gather(read("long", long), read("short", short))

    asyncio.run(both())
    assert [token for name, heard in turns if name == "long" for token in heard] == list(tokens)
    assert turns[1] == ("short", [7])
    assert 2 < len(turns) < 10
    assert service.num_admitted == 0


def test_tokens_that_queued_before_a_failure_are_not_lost(service):
    service, sinks = service

    async def failing():
        with service.generate([STREAMED]) as batches:
            for update in (PartialOutput((10,)), PartialOutput((11,)), Failed("gone")):
                sinks[0](update)
            assert tokens_of(await anext(batches)) == [10, 11]
            with pytest.raises(Failed, match="gone"):
                await anext(batches)

    asyncio.run(failing())


class Preempting(scripted.Engine):
    """Says of each answer that it was preempted twice."""

    def submit(self, request, sink):
        def preempted(update):
            sink(replace(update, preemptions=2) if isinstance(update, GenerateOutput) else update)

        return super().submit(request, preempted)


def test_queued_tokens_share_one_write_and_keep_their_own_events(llama, tmp_path):
    with scripted.serving(llama, tmp_path, Preempting) as (engine, url):
        engine.scripts.append("one two three")  # all of it is there before the first write
        body = {"prompt": "a", "stream": True, "return_token_ids": True}
        with requests.post(f"{url}/completions", json=body, stream=True, timeout=60) as response:
            written, done = response.raw.read_chunked()
        choices = [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in written.split(b"\n\n")[:-1]]
        assert "".join(choice["text"] for choice in choices) == "one two three"
        assert ({len(choice["token_ids"]) for choice in choices}, done) == ({1}, b"data: [DONE]\n\n")

        metrics = url.removesuffix("/v1") + "/metrics"
        wait_for(lambda: "pipeline_preemptions_total 2.0" in requests.get(metrics, timeout=60).text)


def test_only_small_plain_requests_are_prepared_on_the_event_loop(llama, tmp_path, monkeypatch):
    on_loop, prepare = [], RequestPreprocessor.prepare

    def noting(*arguments, **keywords):
        on_loop.append(not threading.current_thread().name.startswith("asyncio_"))
        return prepare(*arguments, **keywords)

    monkeypatch.setattr(RequestPreprocessor, "prepare", noting)
    hello = {"messages": [{"role": "user", "content": "Hello"}]}
    cases = [
        ("completions", {"prompt": "a"}, True),
        ("completions", {"prompt": [5, 6]}, True),
        ("chat/completions", hello, True),
        ("completions", {"prompt": ["a", "b"]}, False),
        ("completions", {"prompt": "a", "n": 2}, False),
        ("completions", {"prompt": "a", "user": "u" * 5000}, False),
        ("completions", {"prompt": "a", "guided_regex": "a+"}, False),
        ("chat/completions", hello | {"response_format": {"type": "json_object"}}, False),
        ("chat/completions", hello | {"tools": [{"type": "function", "function": {"name": "f"}}]}, False),
    ]
    with scripted.serving(llama, tmp_path) as (_, url):
        for route, body, expected in cases:
            on_loop.clear()
            response = requests.post(f"{url}/{route}", json=body | {"max_tokens": 1}, timeout=60)
            assert (response.status_code, set(on_loop)) == (200, {expected}), body


@pytest.mark.long
def test_a_request_that_waits_for_kv_blocks_is_counted_as_waiting(llama, tmp_path):
    length = 20_000  # the pool holds one of these prompts, and the batch has places for all
    limits = ("limits.max_batch_size=4", f"limits.max_seq_len={length}", f"limits.kv_cache_tokens={length}")
    model = servers.chatty(llama, tmp_path)

    def counts():
        metrics = server.metrics()
        return metrics["pipeline_running_sequences"], metrics["pipeline_waiting_sequences"]

    with servers.serving(model.override, "backend=torch", "hardware=cpu", "launch.threads=1", *limits) as server:
        with ExitStack() as held:
            for token in (5, 6, 7):
                held.enter_context(pending(server, prompt=[token] * (length // 2 + 100), ignore_eos=True))
            wait_for(lambda: counts() == (1, 2))
        wait_for(lambda: counts() == (0, 0))


@pytest.mark.long
def test_more_clients_than_the_soft_limit_on_files_wait_for_a_rank_that_reads_nothing(llama):
    """Their requests overfill rank 0's socket too, which must not stop the server from answering."""
    clients, prompts, prompt = 200, 8, list(range(3, 103))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limited = ("prlimit", f"--nofile=100:{hard}", *servers.PIPELINE, "serve")
    settings = (llama.override, "limits.max_batch_size=64", f"serve.max_queue={clients * prompts}")
    data = json.dumps({"prompt": [prompt] * prompts, "max_tokens": 2, "return_token_ids": True})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}"
    with servers.serving(*settings, executable=limited) as server, ExitStack() as held:
        server.ranks[0].suspend()
        address = ("127.0.0.1", int(server.root.rpartition(":")[2]))
        connections = [held.enter_context(socket.create_connection(address, timeout=120)) for _ in range(clients)]
        for connection in connections:
            connection.sendall(request.encode())
        wait_for(lambda: server.admitted() == clients * prompts)
        server.ranks[0].resume()
        answers = []
        for connection in connections:
            with HTTPResponse(connection) as response:
                response.begin()
                answers += [tuple(choice["token_ids"]) for choice in json.load(response)["choices"]]
    assert answers == [llama.generate(prompt, 2)] * clients * prompts
