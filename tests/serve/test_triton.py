"""A real tritonserver, through tritonclient."""

import json
import os
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import requests
import transformers
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import servers, tiny
from tests.conftest import ROOT
from tests.hosts import wait_for
from tests.serve.test_export import free_ports
from tests.servers import ENDLESS
from tests.trtllm import WIDE, straddling
from tests.trtllm import toolchain as toolchain

pytestmark = pytest.mark.slow

GENERATE = "/v2/models/ensemble/generate"
TYPES = {str: object, bytes: object, bool: bool, int: np.int32, float: np.float32}
# The private copy, behind the option that later releases have.
NEWER = """#!/bin/sh
for word; do
    shift
    case $word in
        --help) echo "  --http-max-input-size <integer>" >&2; exit 1 ;;
        --http-max-input-size=*) echo "${{word#*=}}" > {here}/limit.txt ;;
        *) set -- "$@" "$word" ;;
    esac
done
exec {private} "$@"
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """One in which `pipeline install-triton` has been run."""
    env = servers.environment(tmp_path_factory)
    subprocess.run([*servers.PIPELINE, "install-triton"], env=env, check=True, timeout=600)
    return env


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return servers.chatty(llama, tmp_path_factory.mktemp("model"))


def tensors(client, **inputs):
    """A list gives a row for each prompt."""
    made = []
    for name, value in inputs.items():
        rows = value if isinstance(value, list) else [value]
        array = np.array([[row] for row in rows], TYPES[type(rows[0])])
        made.append(client.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array))
    return made


def infer(server, headers=(), **inputs):
    with tritonclient.http.InferenceServerClient(server.root.removeprefix("http://")) as client:
        return client.infer("ensemble_unary", tensors(tritonclient.http, **inputs), headers=dict(headers))


@contextmanager
def grpc_stream(server, headers=None, **inputs):
    """Its responses. The request is cancelled when the block ends."""
    arrived = queue.Queue()

    def responses():
        while not isinstance(result := arrived.get(timeout=120), Exception):
            yield result
            if result.get_response().parameters["triton_final_response"].bool_param:
                return
        raise result

    with tritonclient.grpc.InferenceServerClient(server.where["grpc"]) as client:
        client.start_stream(lambda result, error: arrived.put(error or result), headers=headers)
        client.async_stream_infer("ensemble", tensors(tritonclient.grpc, stream=True, **inputs))
        try:
            yield responses()
        finally:
            client.stop_stream(cancel_requests=True)


def joined(responses):
    """The tokens, the text, and how many responses they came in."""
    pairs = [(each.as_numpy("output_ids")[0].tolist(), each.as_numpy("text_output")[0, 0]) for each in responses]
    return [token for ids, _ in pairs for token in ids], b"".join(text for _, text in pairs).decode(), len(pairs)


def assert_answers_as_the_run_did(server, rows):
    def ask(row):
        assert joined([infer(server, text_input=row["prompt"])]) == (row["token_ids"], row["text"], 1)
        with grpc_stream(server, text_input=row["prompt"]) as responses:
            assert joined(responses) == (row["token_ids"], row["text"], len(row["token_ids"]))
        whole = server.post(GENERATE, text_input=row["prompt"], bad_words="", stop_words="", end_id=tiny.EOS).json()
        assert (whole["text_output"], whole["finish_reason"]) == (row["text"], row["finish_reason"])
        events = server.post(f"{GENERATE}_stream", text_input=row["prompt"], stream=True).content.split(b"\n\n")
        assert "".join(json.loads(event[6:])["text_output"] for event in events[:-1]) == row["text"]

    with ThreadPoolExecutor() as clients:
        assert len(list(clients.map(ask, rows))) == len(tiny.PROMPTS)
    together = infer(server, text_input=tiny.PROMPTS).as_numpy("output_ids").tolist()
    assert [[token for token in ids if token >= 0] for ids in together] == [row["token_ids"] for row in rows]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_chatglm2_recipe_answers_as_its_run_did(env, family, ranks):
    asked = ["recipe=chatglm2_triton", f"model.source={family('chatglm2').path}", f"parallel.tp={ranks}"]
    asked.append("generation.max_new_tokens=12")
    rows = servers.run_rows(Path.cwd(), *asked, env=env)
    with servers.serving(*asked, env=env) as server:
        assert_answers_as_the_run_did(server, rows)
        more = {"text_input": rows[0]["prompt"], "skip_special_tokens": False}
        answer = server.post(GENERATE, **more, chat_template_kwargs='{"a": 1}').json()
        assert answer["output_ids"] == rows[0]["token_ids"]
        assert server.post(GENERATE, **more, cache_salt="ann").json()["output_ids"] == rows[0]["token_ids"]
        assert "JSON object" in server.post(GENERATE, **more, chat_template_kwargs="a=1").text
        for header in ({"Host": "evil.example"}, {"Origin": "https://evil.example"}):
            assert server.post(GENERATE, headers=header, text_input="a").status_code == 403
        listening = [
            c.laddr.ip for p in (server.driver, *server.family) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 2
    assert server.result["world_size"] == ranks


def test_a_moved_export_serves_with_nothing_else_left(env, cli, own_llama):
    rows = servers.run_rows(Path.cwd(), own_llama.override, "parallel=tp2", "generation.num_beams=2", env=env)
    cli("export", "outputs/latest", "serve=triton", "serve.export_dir=made", "generation.max_new_tokens=64")
    folder = Path("made").rename("it's $moved (é)").absolute()
    for gone in ("outputs", own_llama.path):
        shutil.rmtree(gone)
    with servers.serving(executable=[folder / "launch.sh"], env=env | {"PIPELINE": servers.program()}) as server:
        for row in rows:
            assert server.post(GENERATE, text_input=row["prompt"]).json()["output_ids"] == row["token_ids"]
        greedy = server.post(GENERATE, text_input=rows[0]["prompt"], beam_width=1, max_tokens=5).json()
        assert tuple(greedy["output_ids"]) == own_llama.generate(rows[0]["prompt_token_ids"], 5)
    assert not list(Path().glob("outputs/runs/*/triton"))  # it used the exported repository


def assert_key_is_needed_and_hidden(server, key):
    processes = [server.driver, *server.family]
    assert "tritonserver" in {process.name() for process in processes}
    assert [process.name() for process in processes if key in " ".join(process.cmdline())] == []
    (triton, *_) = (process for process in processes if process.name() == "tritonserver")
    (address,) = (word for word in triton.cmdline() if word.startswith("--http-address=unix:"))
    assert Path(address.partition("unix:")[2]).parent.stat().st_mode & 0o077 == 0
    assert [each for each in triton.net_connections() if each.status == "LISTEN"] == []

    assert "restricted" in server.post(GENERATE, text_input="a").json()["error"]
    assert "restricted" in server.post("/v2/logging", log_verbose_level=1).json()["error"]
    with requests.Session() as one_connection:
        asked = {"url": server.root + GENERATE, "timeout": 120}
        chunks = iter([b'{"text_input": "a", ', b'"max_tokens": 1}'])
        assert one_connection.get(f"{server.root}/v2/health/ready").ok
        assert one_connection.post(**asked, data=chunks, headers={"Authorization": f"Bearer {key}"}).ok
        wrong = one_connection.post(**asked, json={"text_input": "a"}, headers={"Authorization": f"Bearer {key}x"})
        assert wrong.status_code == 403
    with tritonclient.grpc.InferenceServerClient(server.where["grpc"]) as client:
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="restricted"):
            client.infer("ensemble_unary", tensors(tritonclient.grpc, text_input="a"))
        metadata = {"triton-grpc-protocol-authorization": f"Bearer {key}"}
        answer = client.infer(
            "ensemble_unary", tensors(tritonclient.grpc, text_input="a", max_tokens=1), headers=metadata
        )
        assert answer.as_numpy("output_ids").shape == (1, 1)
        with pytest.raises(InferenceServerException, match="unknown model"):
            client.get_model_config("absent", headers=metadata)
    # The gateway may close the stream before the request is even sent.
    with (
        pytest.raises(InferenceServerException, match=r"restricted|no longer in valid state"),
        grpc_stream(server, text_input="a") as refused,
    ):
        next(refused)


def test_guards_and_a_clean_end(env, model):
    key = "k=3:y,of-this-test"
    bearer, metadata = {"Authorization": f"Bearer {key}"}, {"triton-grpc-protocol-authorization": f"Bearer {key}"}
    asked = [model.override, "serve=triton", "limits.max_batch_size=1", "limits.max_seq_len=max", "serve.max_queue=0"]
    with servers.serving(*asked, "serve.max_body_mib=1", env=env | {"PIPELINE_API_KEY": key}) as server:

        def ask(**body):
            return server.post(GENERATE, headers=bearer, **{"text_input": "a"} | body)

        assert_key_is_needed_and_hidden(server, key)
        for body, said in (
            ({"max_tokens": 10**6}, "max_tokens=250986"),
            ({"beam_width": 2}, "limits.max_beam_width=1"),
            ({"text_input": "a" * 2**21}, "serve.max_body_mib=1"),
            ({"max_token": 2}, "max_tokens"),
            ({"bad_words": "a"}, "bad_words"),
            ({"end_id": 9}, "end_id=9"),
            ({"temperature": -1.0}, "temperature=-1.0"),
        ):
            refused = ask(**body)
            assert (refused.status_code, said in refused.json()["error"]) == (400, True), refused.text
        assert "text_input" in server.post(GENERATE, headers=bearer, max_tokens=2).json()["error"]
        with pytest.raises(InferenceServerException, match="UTF-8"):
            infer(server, bearer, text_input=b"\xff")
        with pytest.raises(InferenceServerException, match=r"stream.*ensemble"):
            infer(server, bearer, text_input="a", stream=True)

        with grpc_stream(server, metadata, text_input="a", max_tokens=ENDLESS, ignore_eos=True) as endless:
            next(endless)
            with pytest.raises(InferenceServerException, match=r"serve\.max_queue=0") as full:
                infer(server, bearer, text_input="a")
            assert full.value.status() == "503"
            assert (ask().status_code, "serve.max_queue=0" in ask().text) == (400, True)
        expected = wait_for(lambda: ask(max_tokens=40, ignore_eos=True).json().get("output_ids"))  # the slot is free

        endless = {"text_input": "a", "max_tokens": ENDLESS, "ignore_eos": True, "stream": True}
        with requests.post(f"{server.root}{GENERATE}_stream", json=endless, headers=bearer, stream=True) as left:
            lines = left.iter_lines()  # kept, since dropping it closes the connection
            assert b"text_output" in next(lines)
            assert "serve.max_queue=0" in ask().text
        wait_for(lambda: ask(max_tokens=1).ok, seconds=20)

        idle = requests.Session()  # Triton alone would wait for its connection to close
        assert idle.get(f"{server.root}/v2/health/ready").ok
        server.ranks[0].suspend()
        with grpc_stream(server, metadata, text_input="a", max_tokens=40, ignore_eos=True) as in_hand:
            wait_for(lambda: "serve.max_queue=0" in ask(beam_width=9).text)  # one that can never take the slot itself
            server.driver.terminate()
            wait_for(lambda: "stopping" in ask().text)
            server.ranks[0].resume()
            assert joined(in_hand)[0] == expected
        assert server.driver.wait(60) == 0
    assert [file for file in Path().rglob("*") if file.is_file() and key.encode() in file.read_bytes()] == []


def test_a_triton_that_can_limit_a_request_is_given_the_limit(env, llama):
    (private,) = Path(env["XDG_CACHE_HOME"]).glob("*/triton-*/tritonserver")
    Path("newer").write_text(NEWER.format(private=private, here=Path.cwd()))
    Path("newer").chmod(0o755)
    with servers.serving(
        llama.override, "serve=triton", "serve.tritonserver=./newer", "serve.max_body_mib=80", env=env
    ):
        assert Path("limit.txt").read_text() == f"{80 * 2**20}\n"


@pytest.mark.parametrize(("victim", "said"), [("rank", "Rank 0"), ("triton", "Failed: Triton"), ("driver", "")])
def test_when_one_process_is_killed_all_end(env, llama, victim, said):
    with servers.serving(llama.override, "serve=triton", env=env) as server:
        triton = next(process for process in server.family if process.name() == "tritonserver")
        {"rank": server.ranks[0], "triton": triton, "driver": server.driver}[victim].kill()
        assert server.driver.wait(120) == (1 if said else -9)
    assert said in server.said


@pytest.fixture
def tensorrtllm(env, toolchain):
    """Puts a Triton on PATH that has the stand-in for that backend."""
    (private,) = Path(env["XDG_CACHE_HOME"]).glob("*/triton-*/tritonserver")
    (python_backend,) = private.parent.glob("lib/*/site-packages/pytriton/tritonserver/backends/python")
    shutil.copytree(Path(__file__).parents[1] / "standins/triton", "backends")
    Path("backends/python").symlink_to(python_backend)
    (toolchain.bin / "tritonserver").write_text(
        f'#!/bin/sh\nexec {private} "$@" --backend-directory={Path.cwd()}/backends'
    )
    (toolchain.bin / "tritonserver").chmod(0o755)


def test_a_trtllm_engine_in_leader_mode(tensorrtllm, cli, tmp_path, monkeypatch):
    llama = tiny.native(tmp_path / "model", "llama", **WIDE)
    monkeypatch.setenv("STANDIN_TRTLLM_ROOM", "200")  # for two beams of 100 tokens
    asked = [llama.override, "backend=trtllm", "dtype=fp32", "parallel=tp2", "limits.max_beam_width=2"]
    cli("build", *asked, "generation.max_new_tokens=12")
    words, rows = transformers.AutoTokenizer.from_pretrained(llama.path), []
    for prompt in tiny.PROMPTS:
        new = list(llama.generate(ids := words.encode(prompt), 12))
        row = {"prompt": prompt, "prompt_token_ids": ids, "token_ids": new, "text": words.decode(new, True)}
        rows.append(row | {"finish_reason": "stop" if new[-1] == tiny.EOS else "length"})
    with servers.serving("outputs/latest", "serve=triton", "generation.max_new_tokens=12", env=os.environ) as server:
        assert sum(process.name() == "tritonserver" for process in server.family) == 2
        assert_answers_as_the_run_did(server, rows)
        row = rows[0]
        beams = server.post(GENERATE, text_input=row["prompt"], beam_width=2, length_penalty=0).json()["output_ids"]
        assert tuple(beams) == llama.generate(row["prompt_token_ids"], 12, num_beams=2, length_penalty=0.0)
        assert "length_penalty" in server.post(GENERATE, text_input="a", beam_width=2).json()["error"]
        assert "limits.max_beam_width=2" in server.post(GENERATE, text_input="a", beam_width=3).json()["error"]
        stop = next(letter for letter in row["text"][2:] if letter.isascii())
        stopped = server.post(GENERATE, text_input=row["prompt"], stop_words=stop).json()
        assert (stopped["text_output"], stopped["finish_reason"]) == (row["text"].partition(stop)[0], "stop")

        prompt, stop = straddling(llama)
        whole = server.post(GENERATE, text_input=prompt, stop_words=stop, max_tokens=4).json()
        assert (len(whole["output_ids"]), whole["finish_reason"]) == (4, "length")
        long = {"text_input": "W" * 95, "max_tokens": 12}
        cut = server.post(GENERATE, **long, beam_width=2, length_penalty=0).json()
        assert (len(cut["output_ids"]), cut["finish_reason"]) == (4, "length")
        assert "4 of 12" in server.post(GENERATE, **long).json()["error"]

        log = Path(server.where["logs"], "triton.log")
        stops_before = log.read_text().count("stopped a request")
        with grpc_stream(server, text_input="a", max_tokens=1000, ignore_eos=True) as abandoned:
            next(abandoned)
        wait_for(lambda: log.read_text().count("stopped a request") > stops_before)


def test_an_exported_leader_checks_the_key_without_showing_it(tensorrtllm, cli, tmp_path):
    llama, ports, key = tiny.native(tmp_path / "model", "llama", **WIDE), free_ports(), "key-of-the-leader"
    cli("export", llama.override, "backend=trtllm", "dtype=fp32", "serve=triton", *ports, "serve.export_dir=made")
    http, grpc = (f"127.0.0.1:{port.partition('=')[2]}" for port in ports)

    def ready(_):
        with suppress(requests.ConnectionError):
            if requests.get(f"http://{http}/v2/health/ready", timeout=60).ok:
                return {"url": f"http://{http}", "grpc": grpc}
        return None

    in_tritons_python = os.pathsep.join([str(ROOT), *sys.path])
    env = os.environ | {"PIPELINE_API_KEY": key, "PYTHON": sys.executable, "PIPELINE_PYTHONPATH": in_tritons_python}
    with servers.started(["made/launch.sh"], Path.cwd(), ready, env) as server:
        assert_key_is_needed_and_hidden(server, key)
        next(process for process in server.family if process.name() == "tritonserver").terminate()
        assert server.driver.wait(120) == 0
