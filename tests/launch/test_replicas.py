"""parallel.dp: where replicas go, how they share the work, and what becomes of it when one is lost."""

import json
import re
from pathlib import Path
from queue import SimpleQueue

import psutil
import pytest
import requests

import pipeline
from pipeline.errors import Failed
from pipeline.launch import slurm
from pipeline.launch.prefix_routing import RecentPrefixes, prefix_hashes
from pipeline.launch.replica import PendingRequest
from pipeline.report.rows import read_row
from pipeline.spec.work import GenerateOutput, GenerateRequest, Generation, Likelihood, PartialOutput
from tests.hosts import alive, wait_for
from tests.launch import test_launch, test_supervision
from tests.launch.test_launch import GPUS
from tests.launch.test_supervision import ending, right_tokens
from tests.problems import only_problem, problems_of
from tests.servers import ENDLESS, chatty, serving

planned, generating = test_launch.planned, test_supervision.generating


def replica_processes(logs=Path("outputs/latest/logs")):
    """Rank 0 of each."""
    found = sorted(logs.glob("replica*/rank0.log"))
    return [psutil.Process(int(re.search(r"pid (\d+)", log.read_text())[1])) for log in found]


@pytest.mark.parametrize(
    ("overrides", "placed"),
    [
        (["parallel.dp=2", "launch.hosts=a,b"], ["a:1", "b:1"]),
        (["parallel.dp=3", "launch.hosts=a,b"], ["a:1", "a:1", "b:1"]),
        (["parallel=tp2", "parallel.dp=2", "launch.hosts=a:3,b:3"], ["a:2", "b:2"]),
        (["parallel=tp2", "parallel.dp=2", "launch.hosts=a,b,c,d"], ["a:1,b:1", "c:1,d:1"]),
        (["parallel=tp2", "parallel.dp=2", "launch.hosts=a:2,b:1,c:1,d:1"], ["a:1,b:1", "c:1,d:1"]),
        (["parallel=tp2pp2", "parallel.dp=2", "launch.hosts=a:3,b:3,c:3,d:3"], ["a:2,b:2", "c:2,d:2"]),
    ],
)
def test_each_replica_is_an_mpi_job_on_its_own_hosts(planned, overrides, placed):
    commands = [replica.command for replica in planned("launch=hosts", *overrides).launch.replicas]
    assert [command[command.index("-hosts") + 1] for command in commands] == placed


def test_replicas_that_cannot_be_placed_are_refused(planned):
    six_ranks = ("launch=hosts", "parallel=tp2", "parallel.dp=3")
    only_problem(problems_of(planned, *six_ranks, "launch.hosts=a:2,b:2"), value=6, limit=4)
    only_problem(problems_of(planned, *six_ranks, "launch.hosts=a:3,b:3"), key="parallel.dp", value=3, limit=2)


def test_the_users_own_launcher_cannot_hold_replicas(planned, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_RANK", "0")
    only_problem(problems_of(planned, "parallel.dp=2"), key="parallel.dp", value=2, limit=1)


@pytest.mark.parametrize(
    ("overrides", "devices"),
    [
        (["parallel=tp2"], [(0, 1), (2, 3)]),
        (["launch.devices=[5,2]"], [(5,), (2,)]),
        (["backend=trtllm", "parallel=tp2"], [(0, 1), (2, 3)]),
        (["backend=trtllm_torch", "parallel=tp2"], [(0, 1), (2, 3)]),
        (["launch=hosts", "launch.hosts=a,b", "hardware.count=1"], [(0,), (0,)]),
    ],
)
def test_replicas_have_gpus_of_their_own_and_one_engine(planned, overrides, devices):
    one, two = (planned(*GPUS, *overrides, f"parallel.dp={dp}") for dp in (1, 2))
    assert [two.of_replica(number).launch.devices for number in range(2)] == devices
    assert (two.engine, two.stages["build"].key) == (one.engine, one.stages["build"].key)


def test_gpus_and_memory_are_counted_for_every_replica(planned):
    problem = only_problem(problems_of(planned, *GPUS, "hardware.count=4", "parallel=tp2", "parallel.dp=3"), limit=4)
    assert {"parallel.dp": 2} in problem.fixes
    job = planned(*GPUS, "hardware.count=4", "parallel=tp2", "parallel.dp=4", "launch=slurm")
    assert slurm.resource_options(job, job.launch.job) == ["--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4"]

    limits = ("limits.max_batch_size=1", "limits.max_seq_len=128")
    room = f"hardware.memory_gib={2.5 * planned(*limits).ranks[0].memory.total / 2**30}"
    assert planned(*limits, room, "parallel.dp=2").replicas == 2
    assert {"parallel.dp": 2} in only_problem(problems_of(planned, *limits, room, "parallel.dp=3")).fixes


def test_replicas_of_a_given_engine_give_transformers_tokens_in_order(cli, llama):
    Path("many.txt").write_text("".join(f"{'Hello ' * (n % 5)}{n}\n" for n in range(24)))
    engine = cli("build", llama.override).result["stages"]["build"]["path"]
    words = [f"engine={engine}", "parallel.dp=2", "limits.max_batch_size=2"]
    outcome = cli("run", *words, "prompts.file=many.txt", "generation.max_new_tokens=3")
    assert [row["index"] for row in outcome.rows] == list(range(24))
    right_tokens(outcome.rows, llama, 3)
    assert "tp 1 × pp 1 × dp 2 = 2 ranks" in outcome.out
    assert len(list(Path("outputs/latest/logs").glob("replica*/rank0.log"))) == 2


@pytest.mark.long
def test_a_run_ends_with_any_replica_and_can_be_resumed_and_replayed(generating, cli, llama):
    Path("some.txt").write_text("Hello\n" * 60)
    driver, _ = generating("parallel=tp1", "parallel.dp=2", "prompts.file=some.txt", "limits.max_batch_size=1")
    replica_processes()[1].kill()
    outcome = ending(driver)
    assert outcome.code == 1
    assert re.match(r"Failed: Replica 1: Rank 0 \(pid \d+\) died.*\n.*\n  Log: .*replica1/rank0.log", outcome.err)
    rows = cli("resume", "outputs/latest").rows
    assert len(rows) == 60
    assert {tuple(row["token_ids"]) for row in rows} == {llama.generate(rows[0]["prompt_token_ids"], 64)}
    replay = cli("replay", "outputs/latest", "--json")
    assert json.loads(replay.out)["same_tokens"]
    assert json.loads(Path("outputs/latest/plan.json").read_text())["replicas"] == 2


@pytest.mark.long
def test_a_scenario_fills_every_replica_and_is_shared_among_their_gpus(cli, llama):
    lengths = ("evaluate.input_len=8", "evaluate.output_len=4", "evaluate.repeats=1", "limits.max_batch_size=2")
    outcome = cli(llama.override, "evaluate=speed", "parallel.dp=2", *lengths)
    assert "4 at a time" in outcome.out
    rate, file = outcome.result["metrics"]["output_tokens_per_s"], Path("outputs/latest/plan.json")
    assert read_row(file.parent).metrics["output_tokens_per_s_per_device"] == rate  # one host's CPU
    plan = json.loads(file.read_text())
    file.write_text(json.dumps(plan | {"device": plan["device"] | {"sm": 89}}))
    assert read_row(file.parent).metrics["output_tokens_per_s_per_device"] == rate / 2


@pytest.mark.long
def test_a_loaded_engine_balances_and_outlives_all_replicas_but_the_last(llama, tmp_path):
    model = chatty(llama, tmp_path)
    with pipeline.load(
        [model.override, "parallel.dp=2", "limits.max_seq_len=max", "limits.max_batch_size=2"]
    ) as engine:
        ranks, processes = engine._ranks, replica_processes()
        first, second = list(range(3, 43)), list(range(50, 90))
        for prompt in (first, second, [*second, 7], [*second, 8]):
            engine.generate([prompt], max_new_tokens=1)
        assert [replica.num_assigned for replica in ranks.replicas] == [1, 3]

        endless = ranks.submit(GenerateRequest(tuple(first), Generation(ENDLESS, ignore_eos=True)), lambda _: None)
        heard, sampled = SimpleQueue(), {"max_new_tokens": 1000, "temperature": 1.0, "ignore_eos": True}
        ranks.submit(GenerateRequest(tuple(first), Generation(**sampled), stream=True), heard.put)
        assert [replica.num_pending for replica in ranks.replicas] == [1, 1]
        ranks.cancel(endless)
        updates = [heard.get(timeout=60)]
        processes[1].kill()
        while isinstance(updates[-1], PartialOutput):
            updates.append(heard.get(timeout=60))
        whole = engine.generate([first], **sampled)[0].token_ids
        assert updates[-1].token_ids == whole
        assert tuple(token for update in updates[:-1] for token in update.token_ids) == whole[:-1]
        assert [replica.num_assigned for replica in ranks.replicas] == [4, 4]  # so it was moved
        assert [bool(replica.failure_reason) for replica in ranks.replicas] == [False, True]

        processes[0].kill()
        with pytest.raises(Failed, match="Replica 0: Rank 0"):
            engine.generate([first], max_new_tokens=1000)
    wait_for(lambda: not any(map(alive, processes)))
    result = json.loads(Path("outputs/latest/result.json").read_text())
    assert result["status"] == "failed"
    assert any(note.startswith("Replica 1: Rank 0") for note in result["notes"])


@pytest.mark.long
def test_a_server_fills_every_replica_and_outlives_the_loss_of_one(llama, tmp_path):
    model = chatty(llama, tmp_path)
    limits = ("limits.max_seq_len=max", "limits.max_batch_size=1", "serve.max_queue=0")
    with serving(model.override, "parallel.dp=2", *limits) as server:
        short, url = {"prompt": [3, 4, 5], "max_tokens": 4}, server.root + "/v1/completions"
        endless = short | {"max_tokens": ENDLESS, "ignore_eos": True, "stream": True}
        expected = server.post("/v1/completions", **short).json()["choices"]
        with requests.post(url, json=endless, stream=True, timeout=120):
            # In turn, every other one would wait for the endless request.
            assert [server.post("/v1/completions", **short).json()["choices"] for _ in range(3)] == [expected] * 3
            with requests.post(url, json=endless, stream=True, timeout=120):
                assert server.metrics()["pipeline_running_sequences"] == 2
                turned_away = server.post("/v1/completions", **short)
                assert turned_away.status_code == 429
                assert "2 replicas" in turned_away.json()["error"]["message"]
        wait_for(lambda: not server.admitted())

        replica_processes(Path(server.where["logs"]))[0].kill()
        wait_for(lambda: server.metrics()["pipeline_replicas"] == 1)
        assert [server.post("/v1/completions", **short).json()["choices"] for _ in range(2)] == [expected] * 2
    assert "Replica 0: Rank 0" in server.said
    assert server.result["status"] == "ok"


def test_a_stream_that_is_taken_over_repeats_nothing_and_never_changes_its_story():
    def streamed(*tokens):
        return PartialOutput(tokens, tuple(Likelihood(-token, ()) for token in tokens))

    def taken_over():
        pending = PendingRequest(GenerateRequest((1,), Generation(), stream=True), print)
        assert pending.deduplicate(streamed(5, 6, 7)) == streamed(5, 6, 7)
        pending.was_reassigned = True
        return pending

    pending = taken_over()
    assert [pending.deduplicate(each) for each in (streamed(5, 6), streamed(7, 8), streamed(9))] == [
        None,
        streamed(8),
        streamed(9),
    ]
    for other in (streamed(5, 4), GenerateOutput((5, 6, 4, 8), "", "stop", ()), GenerateOutput((5, 6), "", "stop", ())):
        assert isinstance(taken_over().deduplicate(other), Failed)


def test_only_a_beginning_counts_as_seen():
    seen, prompt = RecentPrefixes(), tuple(range(70))
    seen.add(prefix_hashes(prompt, "ann"))
    others = [prompt + prompt, (*prompt[:40], 0, *prompt[41:]), (9, *prompt[1:]), prompt[16:]]
    assert [seen.num_matching_blocks(prefix_hashes(other, "ann")) for other in others] == [2, 1, 0, 0]
    assert [seen.num_matching_blocks(prefix_hashes(prompt, owner)) for owner in ("bob", None)] == [0, 0]
