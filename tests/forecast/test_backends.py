"""Each backend's forecast follows how that backend spends a step."""

import json
import re
from pathlib import Path

import msgspec
import pytest

import pipeline
from pipeline.config.compose import compose
from pipeline.forecast.formula import SpeedModel, StepTime
from pipeline.spec.forecast import Load
from pipeline.spec.model import Layout
from pipeline.spec.step_profile import HostWork, StepProfile
from pipeline.store.records import plan_json

CHAT = ["model=llama3_8b", "evaluate.input_len=500", "evaluate.output_len=250"]
BUSY = [*CHAT, "hardware=h100", "evaluate.arrival_rate=20"]
SAMPLED = ["generation.temperature=0.7", "generation.top_p=0.9"]
POSITION_BYTES = 2 * 32 * 8 * 128 * 2  # keys and values, layers, KV heads, head size, bfloat16
H100_BYTES_PER_MS = 0.78 * 3350e6


def forecast(*overrides):
    return pipeline.plan(overrides).forecast


def advice(plan):
    """Returns the overrides that the plan's note on other backends suggests."""
    notes = [note for note in plan.notes if note.startswith("By the forecast")]
    return re.fullmatch(r".* Try (.*)\.", notes[0])[1].split() if notes else []


def test_tensorrt_reads_its_whole_cache_and_a_paged_backend_only_the_tokens_in_use():
    def token_ms(backend, longest):
        load = ["evaluate.concurrency=32", "evaluate.input_len=8", f"limits.max_seq_len={longest}"]
        return forecast(*CHAT, "hardware=h100", f"backend={backend}", *load).tpot_ms.expected

    more_ms = 32 * (8192 - 2048) * POSITION_BYTES / H100_BYTES_PER_MS
    assert token_ms("tensorrt", 8192) - token_ms("tensorrt", 2048) == pytest.approx(more_ms, rel=0.02)
    for backend in ("torch", "trtllm"):
        assert token_ms(backend, 8192) == token_ms(backend, 2048)


def test_a_long_tensorrt_cache_costs_a_copy_of_the_span_in_use():
    def token_ms(length, longest):
        load = ["evaluate.concurrency=1", f"evaluate.input_len={length}", f"limits.max_seq_len={longest}"]
        return forecast(*CHAT, "hardware=h100", "backend=tensorrt", *load).tpot_ms.expected

    assert token_ms(5000, 32768) == token_ms(7000, 32768) == token_ms(7000, 65536)
    more_ms = 3 * (16384 - 8192) * POSITION_BYTES / H100_BYTES_PER_MS
    assert token_ms(9000, 32768) - token_ms(7000, 32768) == pytest.approx(more_ms, rel=0.02)


@pytest.mark.parametrize(
    ("gpu", "concurrency", "running", "tokens_per_s"),
    [("h100", 1, 1, 133), ("h100", 32, 32, 1860), ("h100", 128, 118, 2680), ("l4", 32, 9, 96)],
)
def test_tensorrts_throughput_is_that_worked_out_for_a_cache_of_4096_positions(gpu, concurrency, running, tokens_per_s):
    """The figures add the unused positions' bytes to a forecast of the tokens in use."""
    load = [f"evaluate.concurrency={concurrency}", "limits.max_seq_len=4096"]
    found = forecast(*CHAT, f"hardware={gpu}", "backend=tensorrt", *load)
    assert found.running == running
    assert found.output_tokens_per_s.expected == pytest.approx(tokens_per_s, rel=0.03)


@pytest.mark.parametrize("sampling", [[], SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(("longest", "gpus"), [("auto", 2), (4096, 3), (8192, 4)])
def test_tensorrt_needs_more_gpus_for_a_longer_cache_and_none_for_sampling(longest, gpus, sampling):
    asked = [*BUSY, "parallel=auto", f"limits.max_seq_len={longest}", *sampling]
    assert [pipeline.plan([*asked, f"backend={name}"]).total_ranks for name in ("tensorrt", "torch")] == [gpus, 1]


def test_sampling_costs_a_cpu_time_for_each_logit_and_a_gpu_next_to_none():
    load = ["model=llama3_8b", "evaluate.input_len=16", "evaluate.output_len=1000", "evaluate.concurrency=128"]
    greedy, sampled = (forecast(*load, "hardware=h100", *how).tpot_ms.expected for how in ([], SAMPLED))
    assert greedy <= sampled < 1.02 * greedy

    shape = compose(["model=llama3_8b"]).settings.model.shape | {"num_hidden_layers": 1}
    Path("wide").mkdir()
    Path("wide/config.json").write_text(json.dumps(shape))
    load = ["model=./wide", "model.weights=random", "evaluate.input_len=8", "evaluate.concurrency=32"]
    greedy, sampled = (forecast(*load, *how).tpot_ms.expected for how in ([], SAMPLED))
    assert 1e-6 < (sampled - greedy) / (32 * shape["vocab_size"]) < 4e-6  # a few nanoseconds for each logit


@pytest.mark.parametrize(
    ("overlapped", "rows", "seconds", "bound"),
    [(False, 2, 12, "compute"), (True, 2, 10, "compute"), (True, 30, 30, "the host"), (False, 30, 40, "the host")],
)
def test_host_work_adds_to_a_step_unless_it_overlaps(overlapped, rows, seconds, bound):
    class TenSeconds(SpeedModel):
        def device_time(self, tokens, rows, cached, pairs):
            return StepTime(0, 10, 0, 0)

    profile = StepProfile(host=HostWork(step_s=0, row_s=1, overlapped=overlapped))
    decode = TenSeconds(sizes=None, layout=Layout(), profile=profile).at_batch_size(Load(8, 8), rows).decode
    assert (decode.seconds, decode.bottleneck) == (seconds, bound)


@pytest.mark.parametrize(
    ("setup", "measured"),
    [
        ("model=llama7b dtype=float16 evaluate.concurrency=1", 195),
        ("model=llama7b dtype=fp8 evaluate.concurrency=1", 313),
        ("model=llama7b dtype=int8 evaluate.concurrency=1", 317),
        ("model=llama7b dtype=int4 evaluate.concurrency=1", 382),
        ("model=mistral7b evaluate.concurrency=2048 limits.max_batch_size=1024", 18_677),
    ],
)
def test_the_torch_backends_throughput_on_an_h100_is_as_measured(setup, measured):
    """The figures are from `make bench-gpu`."""
    lengths = ["evaluate.input_len=128", "evaluate.output_len=128"]
    found = forecast(*lengths, *setup.split(), "hardware=h100", "backend=torch").output_tokens_per_s
    assert found.expected == pytest.approx(measured, rel=0.15)
    assert found.high == pytest.approx(1.35 * found.expected, rel=0.01)


def test_as_many_requests_run_as_the_pool_holds():
    asked = [*CHAT, "backend=torch", "hardware=l4", "evaluate.concurrency=128"]
    assert forecast(*asked, "limits.kv_cache_tokens=7500").running == 10
    plan = pipeline.plan(asked)
    assert 32 < plan.forecast.running == plan.kv_cache_tokens // 750 < 128


@pytest.mark.parametrize(
    ("backend", "setup"),
    [
        ("tensorrt", "hardware=h100 evaluate.concurrency=1"),
        ("tensorrt", "hardware=h100 evaluate.concurrency=32"),
        ("tensorrt", "hardware=h100 evaluate.arrival_rate=5 limits.max_batch_size=64"),
        ("torch", "hardware=h200 evaluate.concurrency=1"),
        ("torch", "hardware=a100_80gb evaluate.concurrency=256"),
        ("torch", "hardware=h100 evaluate.concurrency=32 parallel=tp2"),
        ("torch", "hardware=h100 evaluate.concurrency=32 parallel.pp=2"),
        ("torch", "hardware=h200 evaluate.concurrency=32 model=mixtral"),
        ("torch", "hardware=l4 evaluate.concurrency=128"),  # our pool is the larger
    ],
)
def test_no_range_of_what_is_unmeasured_goes_beyond_tensorrt_llms_figure(backend, setup):
    ours, theirs = (forecast(*CHAT, *setup.split(), f"backend={name}") for name in (backend, "trtllm_torch"))
    assert ours.output_tokens_per_s.high <= theirs.output_tokens_per_s.expected
    assert ours.tpot_ms.low >= theirs.tpot_ms.expected
    assert ours.tpot_ms.high >= 1.98 * ours.tpot_ms.expected
    if ours.running == theirs.running:  # or the wait for a place differs
        assert ours.ttft_ms.low >= theirs.ttft_ms.expected


def test_the_plan_names_a_backend_that_needs_fewer_gpus():
    asked = [*BUSY, "backend=tensorrt", "parallel=auto"]
    plan = pipeline.plan(asked)
    assert (plan.total_ranks, advice(plan)) == (2, ["backend=torch"])
    advised = pipeline.plan([*asked, *advice(plan)])
    assert (advised.total_ranks, advice(advised)) == (1, [])


@pytest.mark.long
def test_each_count_in_the_note_is_that_of_the_backends_own_plan():
    asked = [*CHAT, "model=llama3_70b", "hardware=l4", "evaluate.arrival_rate=2", "parallel=auto"]
    counts = re.findall(r"(\d+) with backend=(\w+)", " ".join(pipeline.plan([*asked, "backend=tensorrt"]).notes))
    assert len(counts) == 3
    for gpus, name in counts:
        assert pipeline.plan([*asked, f"backend={name}"]).total_ranks == int(gpus)


@pytest.mark.parametrize("replicas", [1, 4])
def test_a_stated_layout_is_compared_at_the_fewest_gpus(replicas):
    asked = [*BUSY, "backend=tensorrt", f"parallel.dp={replicas}"]
    advised = pipeline.plan([*asked, *advice(pipeline.plan(asked))])
    assert (advised.engine.backend, advised.total_ranks) == ("torch", 1)
    assert advised.forecast.capacity_used < 0.9


def test_no_backend_is_named_for_a_tie_or_without_a_load_or_if_it_refuses_a_setting():
    asked = [*CHAT, "hardware=h100", "backend=tensorrt"]
    assert not advice(pipeline.plan([*asked, "parallel.dp=4"]))
    assert not advice(pipeline.plan([*asked, "parallel.dp=4", "evaluate.arrival_rate=1"]))
    notes = " ".join(pipeline.plan([*asked, "parallel=auto", "evaluate.arrival_rate=24", "dtype=fp8"]).notes)
    assert ("backend=torch" in notes, "backend=trtllm" in notes) == (True, False)


def test_a_refusal_offers_the_backends_that_do_find_a_layout():
    asked = [*BUSY, "backend=tensorrt", "parallel=auto", "hardware.count=1"]
    for rate, offered in ((20, ["torch", "trtllm", "trtllm_torch", "vllm"]), (200, [])):
        with pytest.raises(pipeline.Refused) as refusal:
            pipeline.plan([*asked, f"evaluate.arrival_rate={rate}"])
        (problem,) = refusal.value.details
        assert sorted(fix["backend"] for fix in problem.fixes if "backend" in fix) == offered


def record_run(plan, slower, *, old):
    """Writes the record of a run that took `slower` times the forecast. An old one is as earlier releases wrote it."""
    found = msgspec.to_builtins(plan.forecast)
    if old:
        del found["uncalibrated"]["subject"]["revision"], found["uncalibrated"]["subject"]["sampled"]
    metrics = {"tpot_ms": slower * found["uncalibrated"]["tpot_ms"]}
    folder = Path("outputs/runs", f"slower_{slower}")
    folder.mkdir(parents=True)
    result = {"format_version": 1, "status": "ok", "metrics": metrics, "forecast": found}
    result |= {"run_dir": "", "command": [], "started": "2027-01-01T00:00:00+00:00", "checks": [], "notes": []}
    result |= {name: {} for name in ("model", "skipped_checks", "versions", "hardware")}
    result["stages"] = {stage: {"status": "done", "seconds": 1.0} for stage in plan.stages}
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "plan.json").write_bytes(plan_json(plan))


@pytest.mark.parametrize(
    ("backend", "sampling", "learned"),
    [
        ("onnxruntime", [], True),
        ("onnxruntime", SAMPLED, False),  # its sampler was many times slower
        ("tensorrt", [], False),  # its forecast left the unused cache out
        ("trtllm", [], True),
        ("trtllm", SAMPLED, True),
    ],
)
def test_an_earlier_releases_run_calibrates_only_where_it_is_still_true(llama, backend, sampling, learned):
    where = [llama.override] if backend == "onnxruntime" else ["model=llama3_8b", "hardware=h100"]
    asked = [*where, f"backend={backend}", "evaluate.input_len=8", "evaluate.concurrency=4"]
    record_run(pipeline.plan([*asked, *sampling]), 5, old=True)
    for how in ([], SAMPLED):
        calibration = forecast(*asked, *how).calibration
        assert (calibration and calibration.decode) == (5 if learned else None)


def test_sampled_and_greedy_plans_each_prefer_runs_of_their_kind():
    asked = [*CHAT, "hardware=h100", "backend=tensorrt", "evaluate.concurrency=4"]
    record_run(pipeline.plan(asked), 2, old=False)
    record_run(pipeline.plan([*asked, *SAMPLED]), 3, old=False)
    assert [forecast(*asked, *how).calibration.decode for how in ([], SAMPLED)] == [2, 3]


def test_a_run_lifts_the_limit_of_tensorrt_llms_figure():
    asked = [*CHAT, "hardware=h200", "evaluate.concurrency=1"]
    record_run(pipeline.plan([*asked, "backend=torch"]), 0.8, old=False)
    ours, theirs = (forecast(*asked, f"backend={name}").tpot_ms for name in ("torch", "trtllm"))
    assert ours.low < ours.expected == pytest.approx(0.8 * theirs.expected, rel=0.01)
