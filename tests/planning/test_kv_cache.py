"""`limits.kv_cache_tokens`: the size of a paged KV cache, and the batch that goes with it."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

import pipeline
from pipeline.api import sweep_points
from pipeline.backends import get_backend
from pipeline.config.compose import compose
from pipeline.launch.side_by_side import reserve_devices
from pipeline.planning.planner import make_plan
from tests.problems import only_problem, problems_of

GIB = 2**30
LLAMA3 = ["model=llama3_8b", "model.weights=random", "backend=torch"]
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # layers × keys and values × KV heads × head size × bfloat16
KEY = "limits.kv_cache_tokens"


def problem_of(*words):
    return only_problem(problems_of(pipeline.plan, words))


def overrides(fix):
    return [f"{key}={value}" for key, value in fix.items()]


@pytest.mark.parametrize(("layout", "share"), [("tp1", 1), ("tp2", 2), ("pp2", 2)])
def test_auto_fills_the_gpu_but_for_a_margin(layout, share):
    plan = pipeline.plan([*LLAMA3, "hardware=l4", f"parallel={layout}"])
    assert plan.kv_cache_tokens % 16 == 0
    assert {rank.memory.kv_cache for rank in plan.ranks} == {plan.kv_cache_tokens * TOKEN_BYTES // share}
    assert 0.975 < max(rank.memory.total for rank in plan.ranks) / plan.device.memory <= 0.98
    assert plan.settings[KEY] == "auto"


@pytest.mark.parametrize(("beams", "blocks"), [(1, 4 * 7), (3, 4 * 3 * 8)])
def test_auto_takes_no_more_than_the_limits_can_use(beams, blocks):
    limits = ["limits.max_batch_size=4", "limits.max_seq_len=100", f"generation.num_beams={beams}"]
    assert pipeline.plan([*LLAMA3, "hardware=h100", *limits]).kv_cache_tokens == 16 * blocks


def test_a_gpu_without_memory_of_its_own_leaves_room_for_the_host():
    plan = pipeline.plan([*LLAMA3, "hardware=dgx_spark", "limits.max_seq_len=8192"])
    assert 0.74 < plan.ranks[0].memory.total / plan.device.memory <= 0.75


@pytest.mark.parametrize("guesses", [["speculate=self"], ["speculate=draft", "speculate.model=llama3_8b"]])
def test_a_draft_takes_its_memory_from_the_pool(guesses):
    alone, drafted = (pipeline.plan([*LLAMA3, "hardware=l40s", *more]) for more in ([], guesses))
    assert (alone.kv_cache_tokens - drafted.kv_cache_tokens) * TOKEN_BYTES > 4 * GIB
    assert 0.975 < drafted.ranks[0].memory.total / drafted.device.memory <= 0.98


def test_the_batch_is_a_servers_on_a_gpu_and_follows_the_load():
    def batch(*words):
        return pipeline.plan([*LLAMA3, *words]).engine.limits.max_batch_size

    assert batch("hardware=l4") == 256
    assert batch("hardware=l4", "generation.num_beams=4") == 64
    assert batch("hardware=cpu", "hardware.memory_gib=200") == 8
    assert batch("hardware=h100", "evaluate.concurrency=2048") == 2048
    crowded = pipeline.plan([*LLAMA3, "hardware=l4", "evaluate.concurrency=100000", "evaluate.input_len=100"])
    assert 256 < crowded.engine.limits.max_batch_size < 1.1 * crowded.kv_cache_tokens / 100


@pytest.mark.parametrize("load", [[], ["evaluate.arrival_rate=30"], ["evaluate.concurrency=700"]])
def test_a_stated_pool_is_in_whole_blocks_and_in_no_key(load):
    auto, stated = (pipeline.plan([*LLAMA3, "hardware=h100", *load, *more]) for more in ([], [f"{KEY}=5000"]))
    assert (stated.kv_cache_tokens, stated.ranks[0].memory.kv_cache) == (5008, 5008 * TOKEN_BYTES)
    assert stated.stages["build"].key == auto.stages["build"].key


@pytest.mark.parametrize("name", ["torch", "trtllm", "trtllm_torch"])
@pytest.mark.parametrize(("tokens", "named"), [(2000, "2,048"), (10**6, "22.0 GiB")])
def test_a_pool_below_one_request_or_beyond_memory_is_refused_with_fixes_that_work(name, tokens, named):
    words = [*LLAMA3, f"backend={name}", "hardware=l4", f"{KEY}={tokens}"]
    problem = problem_of(*words)
    assert (problem.key, problem.value, named in problem.cause) == (KEY, tokens, True)
    assert len(problem.fixes) == 2
    for fix in problem.fixes:
        plan = pipeline.plan([*words, *overrides(fix)])
        assert plan.ranks[0].memory.total <= plan.device.memory


def test_each_beam_needs_a_block_more():
    words = [*LLAMA3, "hardware=l4", "generation.num_beams=2", "limits.max_seq_len=128"]
    assert problem_of(*words, f"{KEY}=256").limit == 2 * (128 + 16)


@pytest.mark.parametrize(
    ("where", "backends"),
    [(["backend=onnxruntime"], ["numba", "torch"]), (["backend=tensorrt", "hardware=l4"], ["torch"])],
)
def test_a_contiguous_cache_refuses_it(llama, where, backends):
    words = [llama.override, *where, f"{KEY}=4096"]
    automatic, *paged = (pipeline.plan([*words, *overrides(fix)]) for fix in problem_of(*words).fixes)
    assert automatic.kv_cache_tokens is None
    assert [plan.engine.backend for plan in paged] == backends
    for plan in paged:
        assert (plan.kv_cache_tokens, plan.device.is_gpu) == (4096, automatic.device.is_gpu)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpus_pool_holds_a_full_batch_in_float32_with_padded_values(dtype):
    shape = "model_type:llama,hidden_size:160,intermediate_size:64,num_hidden_layers:3,num_attention_heads:2"
    model = ["model=llama7b", f"model.shape={{{shape},vocab_size:64}}", "model.weights=random"]
    plan = pipeline.plan([*model, "backend=numba", f"dtype={dtype}", "limits.max_seq_len=100"])
    assert plan.kv_cache_tokens == 8 * 128
    assert plan.ranks[0].memory.kv_cache == plan.kv_cache_tokens * 3 * 2 * (80 + 96) * 4


def test_a_cpus_pool_shrinks_to_leave_room_for_the_host():
    plan = pipeline.plan([*LLAMA3, "backend=numba", "dtype=int4", "hardware.memory_gib=10"])
    assert plan.engine.limits.max_seq_len < plan.kv_cache_tokens < 8 * plan.engine.limits.max_seq_len
    assert 0.74 < plan.ranks[0].memory.total / plan.device.memory <= 0.75


def test_tensorrt_llm_is_given_it_as_its_own_cap():
    words = [*LLAMA3, "backend=trtllm_torch", "hardware=h100", f"{KEY}=5000"]
    (options,) = (text for text in pipeline.plan(words).commands.values() if "kv_cache_config" in text)
    assert yaml.safe_load(options)["kv_cache_config"]["max_tokens"] == 5024
    assert problem_of(*words, "backend.options.kv_cache_config.max_tokens=9000").key == KEY
    built = pipeline.plan([*words, "backend=trtllm"])
    assert get_backend("trtllm").exporter.triton.parameters(built, "engine")["max_tokens_in_paged_kv_cache"] == 5024


def test_parallel_auto_takes_the_gpus_that_a_stated_pool_needs(cli):
    words = [*LLAMA3, "hardware=l4", "parallel=auto"]
    assert pipeline.plan(words).total_ranks == 1
    plan = pipeline.plan([*words, f"{KEY}=120000"])
    assert (plan.world_size, plan.kv_cache_tokens) == (2, 120000)
    assert f"{KEY}=120000" in shlex.join(plan.sizing.command)
    assert "120,000 tokens" in cli("plan", *words, f"{KEY}=120000").out


def test_a_run_leaves_what_other_processes_hold(machine, monkeypatch):
    def to_run(gpu, *words):
        return make_plan(compose([*LLAMA3, f"launch.devices=[{gpu}]", *words]), "run")

    monkeypatch.setattr("pipeline.planning.stages.check_disk", lambda *_: None)  # nothing is converted
    machine("h100", "busy_h100", "full_h100", tensorrt=None).with_torch()
    idle, busy = to_run(0), to_run(1)
    assert 0.975 < busy.ranks[0].memory.total / (29.6 * GIB) <= 0.98
    assert any(f"{busy.kv_cache_tokens:,}" in note and f"{idle.kv_cache_tokens:,}" in note for note in busy.notes)
    assert busy.stages["build"].key == idle.stages["build"].key
    assert to_run(1, "hardware=h100").kv_cache_tokens == busy.kv_cache_tokens

    fixes = [{KEY: busy.kv_cache_tokens}, {KEY: "auto"}]
    only_problem(problems_of(to_run, 1, f"{KEY}={idle.kv_cache_tokens}"), key=KEY, fixes=fixes)
    assert only_problem(problems_of(to_run, 2)).limit == pytest.approx(9.6 * GIB)
    shown = pipeline.plan([*LLAMA3, "launch.devices=[2]"])
    assert shown.kv_cache_tokens == idle.kv_cache_tokens
    assert any("9.6 GiB" in note for note in shown.notes)


def test_a_record_and_an_engine_take_the_pool_of_the_machine_that_runs_them(cli, machine, llama):
    def pool_of(*words):
        cli(*words)
        plan = json.loads(Path("outputs/latest/plan.json").read_text())
        assert plan["stages"]["build"]["key"] == key
        return plan["kv_cache_tokens"]

    words = [llama.override, "backend=torch", "limits.max_batch_size=200000"]
    machine("h100", tensorrt=None).with_torch()
    key = pipeline.plan(words).stages["build"].key
    large = pool_of("build", *words)
    record = Path("outputs/latest").resolve()
    engine = Path("outputs/cache/engines", key)

    machine("l4", tensorrt=None).with_torch()
    assert pool_of("replay", record) < large / 3
    assert pool_of("replay", record, f"{KEY}=4096") == 4096
    assert pipeline.plan([f"engine={engine}", f"{KEY}=2048"]).kv_cache_tokens == 2048


@pytest.mark.parametrize(
    ("more", "waits_for"), [([], 1), ([f"{KEY}=4096"], 0), (["backend=tensorrt"], 0), (["hardware=cpu"], 0)]
)
def test_a_sweep_point_whose_pool_is_auto_shares_no_gpu(machine, llama, tmp_path, more, waits_for):
    machine("l4", "l4", "l4").with_torch()
    settings = pipeline.plan([llama.override, "backend=torch", "launch.devices=[1,2]", *more]).settings
    wanted = sweep_points._num_exclusive_gpus(settings)
    assert wanted == waits_for
    with (
        reserve_devices(tmp_path, tmp_path, wanted, [1, 2]) as one,
        reserve_devices(tmp_path, tmp_path, wanted, [1, 2]) as two,
    ):
        assert one + two == [1, 2] * waits_for
