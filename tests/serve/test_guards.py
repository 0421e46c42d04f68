"""Who may use a server, what it does when it is full, and how it ends."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import pytest
import requests

from pipeline.config.schema import ServeSettings
from pipeline.serve.ports import ReservedPorts
from tests import servers
from tests.hosts import wait_for
from tests.problems import find_problem, only_problem, problems_of
from tests.servers import ENDLESS

pytestmark = servers.LEGACY_COMPLETIONS

ENDLESSLY = {"prompt": "a", "max_tokens": ENDLESS, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(llama, tmp_path_factory):
    """Settings for one slot, in which a request can last for ever."""
    folder = tmp_path_factory.mktemp("narrow")
    model = servers.chatty(llama, folder)
    return [model.override, "limits.max_batch_size=1", "limits.max_seq_len=max", f"cache_dir={folder / 'cache'}"]


@contextmanager
def pending(server, **body):
    """A request whose client reads nothing, and leaves with the block."""
    host, port = server.root.removeprefix("http://").split(":")
    data = json.dumps(body)
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect((host, int(port)))
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        yield client


@pytest.mark.long
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(narrow):
    with servers.serving(*narrow, "parallel=tp2", "serve.max_queue=1") as server:
        for stream in (False, True):
            with pending(server, stream=stream, **ENDLESSLY):
                wait_for(lambda: server.admitted() == 1)
                with pending(server, stream=stream, **ENDLESSLY):
                    wait_for(lambda: server.admitted() == 2)
                    full = server.post("/v1/completions", prompt="a")
                    assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
                    assert "serve.max_queue=1" in full.json()["error"]["message"]
                    assert full.json()["error"]["code"] == "rate_limit_exceeded"
                wait_for(lambda: server.admitted() == 1)
            wait_for(lambda: server.admitted() == 0)
            assert server.post("/v1/completions", prompt="a", max_tokens=2).ok
        assert server.metrics()["pipeline_abandoned_requests_total"] == 4

        # A process that spins is always runnable, however busy the machine is.
        for process in (server.driver, *server.ranks):
            states = [time.sleep(0.01) or process.status() for _ in range(40)]
            assert states.count("sleeping") > 4
    assert (server.result["status"], server.result["world_size"]) == ("ok", 2)


# A long name in every chunk fills the sockets' buffers within a few hundred tokens.
WORDY = f"serve.model_name={'m' * 30_000}"


@pytest.mark.long
def test_a_client_that_never_reads_holds_no_place_once_the_engine_is_done(narrow):
    with servers.serving(*narrow, WORDY, "serve.max_queue=0", "serve.client_timeout_s=600") as server:
        with pending(server, stream=True, **ENDLESSLY | {"max_tokens": 600}):
            wait_for(lambda: server.metrics()["pipeline_prompt_tokens_total"] and not server.admitted())
            assert server.access_log() == {}  # its answer is still being written
            assert server.post("/v1/completions", prompt="a", max_tokens=2).ok
        wait_for(lambda: server.metrics()["pipeline_abandoned_requests_total"] == 1)


@pytest.mark.long
def test_a_client_that_takes_or_sends_nothing_is_cut_off(narrow):
    with servers.serving(*narrow, WORDY, "serve.client_timeout_s=0.5") as server:
        with pending(server, stream=True, **ENDLESSLY):
            wait_for(lambda: server.metrics()["pipeline_abandoned_requests_total"] == 1)
            assert server.admitted() == 0
        # 24 choices, each with 21 logprobs for each of 600 tokens: megabytes.
        with pending(server, prompt=[9] * 600, echo=True, logprobs=20, max_tokens=1, n=24):
            wait_for(lambda: server.metrics()["pipeline_abandoned_requests_total"] == 2)
        assert [line["abandoned"] for line in server.access_log().values()] == [True, True]
        with pending(server, prompt="a", max_tokens=1) as client:
            client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
            assert b"serve.client_timeout_s=0.5" in client.makefile("rb").read()


@pytest.mark.long
def test_an_answer_with_no_limit_runs_to_the_end_of_the_sequence(llama):
    with servers.serving(llama.override, "limits.max_seq_len=100") as server:
        answer = server.post("/v1/completions", prompt=[1, 9], ignore_eos=True).json()
        assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (100, "length")


def test_sigterm_finishes_the_requests_in_hand_and_frees_the_port(narrow, llama):
    with servers.serving(*narrow) as server, ThreadPoolExecutor() as clients:
        server.ranks[0].suspend()
        body = {"prompt": [1, 9], "max_tokens": 64, "return_token_ids": True}
        asked = [clients.submit(server.post, "/v1/completions", **body) for _ in range(3)]
        wait_for(lambda: server.admitted() == 3)
        server.driver.terminate()
        wait_for(lambda: not any(c.status == "LISTEN" for c in server.driver.net_connections()))
        server.ranks[0].resume()
        assert {tuple(a.result().json()["choices"][0]["token_ids"]) for a in asked} == {llama.generate([1, 9], 64)}
        assert server.driver.wait(60) == 0
    ReservedPorts(ServeSettings(port=int(server.root.rpartition(":")[2])), None).close()


@pytest.mark.parametrize(
    ("signals", "timeout_s", "code", "said"),
    [
        ([signal.SIGTERM], 0.3, 1, "serve.drain_timeout_s=0.3"),
        ([signal.SIGINT, signal.SIGINT], 600, 130, "Interrupted"),
    ],
)
@pytest.mark.long
def test_a_request_that_will_not_end_is_cut_off(narrow, signals, timeout_s, code, said):
    with servers.serving(*narrow, f"serve.drain_timeout_s={timeout_s}") as server, pending(server, **ENDLESSLY):
        wait_for(server.admitted)
        for number in signals:
            server.driver.send_signal(number)
            wait_for(lambda: "Stopping" in server.said)
        assert (server.driver.wait(60), said in server.said) == (code, True)


def test_a_dead_rank_ends_the_server_and_its_clients_are_told(narrow):
    with servers.serving(*narrow, "parallel=tp2") as server, ThreadPoolExecutor() as clients:
        client = openai.OpenAI(base_url=server.where["url"], api_key="none", max_retries=0)
        stream = client.completions.create(
            model="m", prompt="a", max_tokens=ENDLESS, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        waiting = clients.submit(server.post, "/v1/completions", **ENDLESSLY)
        wait_for(lambda: server.admitted() == 2)
        server.ranks[1].kill()
        with pytest.raises(openai.APIError) as failure:
            list(stream)
        assert (failure.value.code, "Rank" in failure.value.message) == ("server_error", False)
        assert (waiting.result().status_code, server.driver.wait(60)) == (500, 1)
    assert ("Rank 1" in server.said, server.result["status"]) == (True, "failed")


def test_an_api_key_guards_all_but_health_and_is_kept_nowhere(llama):
    key = "k3y-of-this-test"
    with servers.serving(llama.override, "serve.model_name=My/Model", env=os.environ | {"PIPELINE_API_KEY": key}) as s:
        for path in ("/v1/completions", "/v1/models", "/metrics", "/tokenize"):
            for offered in (None, "Bearer", f"Bearer {key}x", key, "Bearer é"):
                refused = s.post(path, headers={"Authorization": offered}, prompt="a")
                assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")
        assert requests.get(f"{s.root}/health").ok
        client = openai.OpenAI(base_url=s.where["url"], api_key=key)
        assert client.completions.create(model="My/Model", prompt="a", max_tokens=2).model == "My/Model"
        with pytest.raises(openai.NotFoundError, match="My/Model") as missing:
            client.completions.create(model="other", prompt="a")
        assert (missing.value.code, missing.value.param) == ("model_not_found", "model")
        with pytest.raises(openai.BadRequestError, match="chat template") as no_template:
            client.chat.completions.create(model="My/Model", messages=[{"role": "user", "content": "a"}])
        assert (no_template.value.code, no_template.value.param) == ("unsupported_parameter", "messages")
        assert key not in s.ranks[0].environ().values()
    assert [file for file in Path().rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []


def test_only_loopback_is_open_without_a_key(refused, llama):
    problems = refused("serve", llama.override, "serve.host=0.0.0.0")
    problem = only_problem(problems, key="serve.host", value="0.0.0.0", fixes=[{"serve.allow_unauthenticated": True}])
    assert "PIPELINE_API_KEY" in problem.advice
    hosts = {"127.0.0.1": False, "127.0.0.2": False, "::1": False, "localhost": False, "::": True, "0": True}
    assert {host: ServeSettings(host=host).needs_key for host in hosts} == hosts
    assert not ServeSettings(host="0.0.0.0", allow_unauthenticated=True).needs_key


def test_a_port_in_use_is_refused_before_any_work(refused, llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        only_problem(refused("serve", llama.override, f"serve.port={port}"), key="serve.port", value=port)
        problems = refused("serve", llama.override, "serve=triton", "serve.port=0", f"serve.grpc_port={port}")
        find_problem(problems, key="serve.grpc_port", value=port)


def test_a_port_is_held_while_the_engine_loads():
    with closing(ReservedPorts(ServeSettings(port=0), None)) as first:
        port = first.numbers["port"]
        only_problem(problems_of(ReservedPorts, ServeSettings(port=port), None), key="serve.port", value=port)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["serve.grpc_port=9"], {"key": "serve.grpc_port", "value": 9, "fixes": [{"serve": "triton"}]}),
        (["serve=triton", "serve.tritonserver=./absent"], {"key": "serve.tritonserver", "value": "./absent"}),
        (["serve=triton", "serve.repository=."], {"key": "serve.repository", "value": "."}),
    ],
)
def test_settings_that_cannot_be_served(refused, llama, words, expected):
    only_problem(refused("serve", llama.override, *words, "serve.port=0"), **expected)


@pytest.mark.parametrize(
    ("word", "facts"),
    [("serve.world_size=2", ["parallel.tp", "parallel.pp"]), ("nowhere", ["nowhere", "outputs/runs"])],
)
def test_an_unknown_setting_or_run_is_not_served(refusal, llama, word, facts):
    said = refusal("serve", llama.override, word, "serve.port=0")
    assert [fact for fact in facts if fact not in said] == []


def test_without_triton_the_command_that_installs_it_is_named(refusal, llama, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "`pipeline install-triton`" in refusal("serve", llama.override, "serve=triton", "serve.port=0")


def test_a_triton_that_cannot_start_is_explained(cli, llama):
    Path("tritonserver").write_text("#!/bin/sh\necho 'error: no such backend'\nexit 7\n")
    Path("tritonserver").chmod(0o755)
    asked = ["serve=triton", "serve.port=0", "serve.tritonserver=./tritonserver"]
    said = cli("serve", llama.override, *asked, code=1).err
    cause, triton_error, log = said[said.index("Failed: Triton") :].splitlines()[:3]
    assert ("status 7" in cause, triton_error.strip(), log.endswith("triton.log")) == (
        True,
        "error: no such backend",
        True,
    )
