"""How a plan for vLLM is divided over hosts, and the rules of parallel.ep."""

import re
from itertools import product

import pytest

import pipeline
from pipeline.backends import fixed_settings
from pipeline.backends.vllm.arguments import engine_flags
from pipeline.backends.vllm.nodes import Master, count_nodes, node_flags, node_sizes
from pipeline.errors import cite
from pipeline.launch.slurm import resource_options
from pipeline.report.forecasts import format_layout
from pipeline.spec.model import Layout
from tests.launch.test_launch import login_node as login_node
from tests.problems import find_problem, only_problem, problems_of

HOSTS = "launch=hosts launch.ssh=true launch.hosts="


@pytest.fixture
def planned(family, standin_vllm):
    def plan(words, model="llama"):
        settings = [family(model).override, "backend=vllm", f"backend.command={standin_vllm}"]
        if "hardware=" not in words:
            settings.append("hardware=h100")
        return pipeline.plan([*settings, "evaluate=none", *words.split()])

    return plan


def with_fix(words, fix):
    return " ".join([words, *(cite(key, value) for key, value in fix.items())])


def ranks_that_vllm_starts(tp, pp, dp, num_nodes):
    """Returns the (replica, rank) pairs of each node, by the arithmetic of vLLM's arguments and its executor."""
    world_size = tp * pp
    local_world_size = world_size * dp // num_nodes
    dp_local = max(local_world_size // world_size, 1)
    nodes_per_replica = max(1, num_nodes // (dp // dp_local))
    share = world_size // nodes_per_replica
    nodes = []
    for node in range(num_nodes):
        first_replica = node * local_world_size // world_size
        first_rank = share * (node % nodes_per_replica)
        replicas = range(first_replica, first_replica + dp_local)
        nodes.append(list(product(replicas, range(first_rank, first_rank + share))))
    return nodes


def test_the_sizes_are_those_at_which_vllm_starts_every_rank_once():
    for tp, pp, dp in product((1, 2, 3, 8), (1, 2, 3), (1, 2, 3, 4, 6)):
        total = tp * pp * dp
        expected = set()
        for num_nodes in (count for count in range(1, total + 1) if total % count == 0):
            started = [rank for node in ranks_that_vllm_starts(tp, pp, dp, num_nodes) for rank in node]
            if started == list(product(range(dp), range(tp * pp))):
                expected.add(total // num_nodes)
        assert set(node_sizes(Layout(tp, pp), dp, is_moe=True)) == expected


def test_a_tp_group_stays_on_one_node_if_it_can():
    assert node_sizes(Layout(4, 3), 1, is_moe=False) == [12, 4, 6, 3, 2, 1]


@pytest.mark.long
def test_each_node_has_its_flags(planned):
    plan = planned("parallel.tp=2 parallel.dp=2 parallel.ep=true", "mixtral")
    assert engine_flags(plan).items() >= {"data-parallel-size": 2, "enable-expert-parallel": True}.items()
    assert [count_nodes(plan, gpus) for gpus in (8, 3, 1)] == [1, 2, 4]

    master = Master("head")
    assert node_flags(plan, 1, 0, master) == {}
    first = {"nnodes": 2, "node-rank": 0, "master-addr": "head", "master-port": 29501, "data-parallel-rpc-port": 29550}
    assert node_flags(plan, 2, 0, master) == first
    assert node_flags(plan, 2, 1, master) == first | {"node-rank": 1, "headless": True}


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "placed"),
    [
        (f"{HOSTS}a,b parallel=tp2", {"a": 1, "b": 1}),
        (f"{HOSTS}a,b parallel=tp2 hardware.count=8", {"a": 2}),
        (f"{HOSTS}a,b,c parallel=tp2pp2 hardware.count=3", {"a": 2, "b": 2}),
        (f"{HOSTS}a:1,b:3,c:2 parallel.dp=4", {"b": 2, "c": 2}),
        (f"{HOSTS}a,b,c parallel.dp=3 hardware.count=2", {"a": 1, "b": 1, "c": 1}),
    ],
)
def test_each_host_has_one_worker_and_as_many_ranks(planned, words, placed):
    plan = planned(words)
    assert {host.name: host.ranks for host in plan.launch.hosts} == placed
    assert ",".join(f"{name}:1" for name in placed) in plan.launch.command
    assert plan.num_jobs == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "fixes"),
    [
        (f"{HOSTS}a,b hardware.count=2 parallel.dp=3", [{"parallel.dp": 2}]),
        (f"{HOSTS}a,b,c,d hardware.count=1 parallel=pp2 parallel.dp=2", [{"parallel.dp": 1}]),  # a dense model
        (f"{HOSTS}a:3,b:1 parallel=tp2pp2", []),
    ],
)
def test_a_split_that_vllm_cannot_start_is_refused(planned, words, fixes):
    find_problem(problems_of(planned, words), fixes=fixes, limit=None)
    for fix in fixes:
        planned(with_fix(words, fix))


@pytest.mark.long
def test_a_job_has_a_gpu_for_each_rank_and_a_worker_on_each_node(planned, login_node):
    plan = planned("launch=slurm hardware.count=4 parallel=tp2 parallel.dp=4")
    assert resource_options(plan, plan.launch.job) == ["--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4"]
    assert "--ntasks=2" in plan.launch.command


@pytest.mark.long
def test_the_users_own_launcher_must_start_one_process_on_each_host(planned, monkeypatch):
    for name, value in {"PMI_SIZE": "2", "PMI_RANK": "0", "MPI_LOCALNRANKS": "2"}.items():
        monkeypatch.setenv(name, value)
    find_problem(problems_of(planned, "parallel=tp2"), subject="MPICH's mpiexec", value=2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "words", "limit", "fixes"),
    [
        ("llama", "parallel=tp2 parallel.ep=true", None, [{"parallel.ep": False}]),
        ("mixtral", "parallel=tp2 parallel.ep=4", 2, [{"parallel.ep": True}]),
        (
            "mixtral",
            "parallel=tp2 parallel.dp=3 parallel.ep=6",
            4,
            [{"parallel.ep": False}, {"parallel.dp": 2, "parallel.ep": True}],
        ),
    ],
)
def test_a_wrong_ep_has_fixes_that_work(planned, model, words, limit, fixes):
    only_problem(problems_of(planned, words, model), key="parallel.ep", limit=limit, fixes=fixes)
    for fix in fixes:
        planned(with_fix(words, fix), model)


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("parallel.dp=2", {"parallel.dp": 1}),
        ("parallel=tp2 parallel.ep=true", {"parallel.ep": False}),
        ("parallel=tp2 parallel.dp=2 parallel.ep=4", {"parallel.dp": 1, "parallel.ep": False}),
    ],
)
def test_a_cpu_build_cannot_divide_whole_experts(planned, words, fix):
    words += " hardware=cpu"
    only_problem(problems_of(planned, words, "mixtral"), fixes=[fix])
    planned(with_fix(words, fix), "mixtral")


@pytest.mark.long
def test_another_backend_refuses_ep(family):
    words = [family("mixtral").override, "backend=torch", "hardware=h100", "parallel=tp2", "parallel.ep=true"]
    only_problem(problems_of(pipeline.plan, words), fixes=[{"parallel.ep": False}, {"backend": "vllm"}])


@pytest.mark.long
def test_ep_is_shown_and_recorded_so_that_dp_can_change(planned, cli, family):
    plan = planned("parallel=tp2 parallel.dp=2 parallel.ep=4", "mixtral")
    assert plan.engine.parallel == Layout(2, 1, 4)
    assert plan.settings["parallel.ep"] is fixed_settings(plan.engine)["parallel.ep"] is True
    assert format_layout(plan) == "tp2 dp2 ep4"

    words = [family("mixtral").override, "backend=vllm", "hardware=h100", "parallel=tp2", "parallel.dp=2"]
    assert "= 4 ranks, with ep 4" in cli("plan", *words, "parallel.ep=true").out
    swept = cli("plan", "-m", *words, "parallel.ep=false,true").out
    assert re.search(r"False .*\n.*True ", swept)
