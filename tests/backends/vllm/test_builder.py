"""The folders that the build stage writes for vLLM, as transformers and the real compressed-tensors load them."""

import copy
import json
import shutil
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

import pipeline
from pipeline.evaluation.reference.rounding import round_weights
from pipeline.models import folder_tensors
from pipeline.models.folder import Folder
from pipeline.serve.target import resolve_target
from tests import tiny, tiny_others
from tests.models.test_adapters import IDS, adapt
from tests.problems import find_problem, only_problem

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]

VLLM = ("backend=vllm", "backend.command=/no/such/vllm")
DTYPES = ("fp8", "int8", "int4")
# The relative error that each type leaves in a matrix of normal weights lies between these.
ERRORS = {"fp8": (0.01, 0.04), "int8": (0.002, 0.012), "int4": (0.05, 0.12)}
OWN_CODE = ("baichuan2_7b", "chatglm3")
WIDE = {"hidden_size": 192, "intermediate_size": 1024}
TRANSPOSED = ("gpt2", "gpt_oss")
NATIVE = [name for name in tiny.EVERY_FAMILY if not name.startswith(("baichuan", "chatglm", *TRANSPOSED))]


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """even(name) is a tiny model whose widths are whole groups of 32. A name of no family is a model_type."""

    @cache
    def make(name):
        path = tmp_path_factory.mktemp(name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny.SHAPE, "intermediate_size", 128)
            if name == "qwen3_moe":
                return tiny.VARIED[name](path, moe_intermediate_size=32)
            if name == "qwen2_moe":
                sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
                return tiny.native(path, name, num_experts=4, num_experts_per_tok=2, **sizes)
            if name == "qwen3":
                return tiny.native(path, name, head_dim=32)
            if name in tiny.EVERY_FAMILY:
                return tiny.EVERY_FAMILY[name](path)
            return tiny.native(path, name)

    return make


@pytest.fixture
def build(cli):
    """build(*overrides) runs `pipeline build` without vLLM, and returns the built folder."""

    def call(*overrides):
        return Path(cli("build", *VLLM, *overrides).result["stages"]["build"]["path"])

    return call


def load(folder):
    """Returns transformers' model of the folder, having checked that each tensor found its place."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    loaded = tiny.Tiny(folder, model)
    loaded.logits(IDS)  # the first pass decompresses the weights
    return loaded


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_rounded(weight, original, dtype):
    least, most = ERRORS[dtype]
    assert least < (weight - original).norm() / original.norm() < most


def assert_only_projections_are_rounded(loaded, original, dtype):
    state = loaded.state_dict()
    for name, weight in original.state_dict().items():
        is_in_decoder = ".layers." in name and "vision_tower" not in name
        is_router = name.endswith("gate.weight")
        if is_in_decoder and weight.ndim > 1 and not is_router:
            assert_rounded(state[name], weight, dtype)
        else:
            assert torch.equal(state[name], weight), name


def build_key(*overrides):
    return pipeline.plan([*VLLM, "hardware=h100", *overrides]).stages["build"].key


CASES = [(name, DTYPES[index % 3]) for index, name in enumerate(NATIVE)]
CASES += [(name, dtype) for name in ("llama", "mixtral", "qwen3_moe", "qwen2_moe") for dtype in DTYPES]


@pytest.mark.parametrize(("name", "dtype"), dict.fromkeys(CASES))
def test_transformers_loads_the_rounded_projections(even, build, name, dtype):
    base = even(name)
    assert_only_projections_are_rounded(load(build(base.override, f"dtype={dtype}")).model, base.model, dtype)


@pytest.mark.parametrize("name", OWN_CODE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_compressed_tensors_reads_a_family_that_transformers_lacks(even, build, name, dtype):
    base = even(name)
    folder = build(base.override, f"dtype={dtype}", "hardware=h100", "model.trust_remote_code=true")
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    (scheme,) = config.config_groups.values()
    written = tensors_in(folder)
    originals = {name: tensor for file in base.path.glob("*.bin") for name, tensor in torch.load(file).items()}
    for tensor_name, original in originals.items():
        if ".layers." not in tensor_name or original.ndim < 2:
            assert torch.equal(written[tensor_name], original)
            continue
        module = tensor_name.removesuffix("weight")
        state = {key.removeprefix(module): value for key, value in written.items() if key.startswith(module)}
        weight = BaseCompressor.get_value_from_registry(config.format).decompress(state, scheme)["weight"]
        assert_rounded(weight.float(), original, dtype)
    assert {file.name for file in base.path.glob("*.py")} <= {file.name for file in folder.iterdir()}


def test_stacked_experts_are_written_one_by_one_under_their_usual_names(even, build, tmp_path):
    base = even("mixtral")
    shutil.copytree(base.path, tmp_path / "stacked")
    save_file(base.model.state_dict(), tmp_path / "stacked/model.safetensors")
    from_stacks = tensors_in(build(f"model={tmp_path / 'stacked'}", "dtype=int4"))
    torch.testing.assert_close(from_stacks, tensors_in(build(base.override, "dtype=int4")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe", "gpt_neox", "qwen2_moe"])
def test_the_rounded_reference_has_the_folders_weights(even, build, name):
    base = even(name)
    engine = pipeline.plan([*VLLM, "hardware=h100", base.override, "dtype=int4"]).engine
    reference = tiny.Tiny(base.path, copy.deepcopy(base.model))
    round_weights(reference.model, engine, engine.quantization)
    np.testing.assert_allclose(load(build(base.override, "dtype=int4")).logits(IDS), reference.logits(IDS), atol=1e-4)


def test_linear_attention_and_a_tower_stay_floats(build, tmp_path):
    base = tiny_others.qwen3_5(tmp_path / "base")
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(build(base.override, "dtype=int4"))
    loaded(torch.tensor([IDS]))
    state = loaded.state_dict()
    for name, weight in base.model.state_dict().items():
        if "visual" not in name and "linear_attn" not in name and name.endswith("_proj.weight"):
            assert_rounded(state[name], weight, "int4")
        else:
            assert torch.equal(state[name], weight), name


def test_shards_have_an_index_and_the_folder_a_tokenizer(even, build, monkeypatch):
    monkeypatch.setattr(folder_tensors, "MAX_SHARD_BYTES", 100_000)
    base = even("llama")
    folder = build(base.override, "dtype=fp8")
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    assert_only_projections_are_rounded(load(folder).model, base.model, "fp8")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (folder / name).read_bytes() == (base.path / name).read_bytes()


def test_memory_does_not_grow_with_the_layers(build, tmp_path):
    peaks = []
    for layers in (1, 4, 20):  # the first build also imports
        base = tiny.native(tmp_path / str(len(peaks)), "llama", len(peaks), num_hidden_layers=layers, **WIDE)
        tracemalloc.start()
        folder = build(base.override, "dtype=int8")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    folder_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert peaks[2] - peaks[1] < folder_bytes / 2


def test_one_folder_serves_every_layout_limit_and_device(even, build):
    model = even("qwen3").override
    changes = ["parallel.tp=2", "parallel.pp=3", "limits.max_seq_len=512", "limits.max_batch_size=3", "hardware=t4"]
    changes += ["hardware=b200", "dtype.kv_cache=fp8", "dtype.compute=bfloat16", "+backend.options.block_size=32"]
    keys = {build_key(model, "dtype=int4", change) for change in changes}
    keys.add(build(model, "dtype=int4", "hardware=cpu").name)
    assert keys == {build_key(model, "dtype=int4")}


def test_what_changes_the_folder_changes_its_key(even, tmp_path):
    path = Path(shutil.copytree(even("llama").path, tmp_path / "llama"))
    model = f"model={path}"
    keys = [build_key(model, f"dtype={dtype}") for dtype in DTYPES]
    keys.append(build_key(model, "dtype=int4", "dtype.method=round"))
    tiny.edit_json(path / "generation_config.json", note="edited")
    keys.append(build_key(model, "dtype=int4"))
    assert len(set(keys)) == len(keys)
    assert build_key(model) is None


def test_the_folder_is_cached_inspected_given_and_pruned(even, cli, build, refused):
    base = even("qwen3")
    folder = build(base.override, "dtype=int4")
    assert cli("build", *VLLM, base.override, "dtype=int4", "parallel.tp=2").statuses[:2] == ["skipped", "cached"]
    for shown in (cli("inspect", folder).out, cli("cache", "list").out):
        assert "int4" in shown
        assert "batch" not in shown

    settings = ["hardware=h100", "parallel.tp=2", "limits.max_seq_len=300", VLLM[1]]
    given = pipeline.plan([f"engine={folder}", *settings])
    assert given.engine == pipeline.plan([*VLLM, base.override, "dtype=int4", *settings]).engine
    assert given.stages["build"].path == str(folder)
    only_problem(refused("plan", f"engine={folder}", "dtype=fp8", *settings), key="dtype.weights")

    as_model = pipeline.plan([*VLLM, f"model={folder}", *settings])
    assert (as_model.engine.precision, as_model.stages["build"].path) == ("int4", None)
    cli("cache", "prune", "--max-size", "0MB")
    assert not folder.exists()


@pytest.mark.parametrize("dtype", DTYPES)
def test_our_own_backends_read_the_folder(even, build, dtype):
    folder = build(even("qwen3_moe").override, f"dtype={dtype}")
    assert pipeline.plan([f"model={folder}", "backend=onnxruntime"]).engine.precision == dtype


def test_random_weights_need_only_a_config(build):
    folder = build("model=llama3_8b", "model.weights=random", "dtype=fp8")
    assert not tensors_in(folder)
    assert transformers.AutoConfig.from_pretrained(folder).quantization_config["format"] == "float-quantized"


@pytest.mark.parametrize("name", ["llama_tied", "mixtral", "gpt2", "gpt_oss", "starcoder2"])
def test_an_adapter_is_merged_as_peft_applies_it(even, build, tmp_path, name):
    base = even(name)
    settings = {"target_modules": "all-linear"}
    if name == "llama_tied":
        settings = {"target_modules": ["q_proj", "lm_head"], "use_dora": True}
    adapted = adapt(base, tmp_path / "adapter", **settings)
    expected = adapted.logits(IDS)
    assert np.abs(expected - base.logits(IDS)).max() > 0.1
    folder = build(base.override, f"model.adapter={adapted.path}", "dtype=float32")
    np.testing.assert_allclose(load(folder).logits(IDS), expected, atol=1e-3)


def test_an_adapter_that_is_given_as_the_model_is_checked_by_its_base(even, standin_vllm, tmp_path):
    base = even("llama")
    adapted = adapt(base, tmp_path / "adapter", target_modules="all-linear")
    tiny.edit_json(adapted.path / "adapter_config.json", base_model_name_or_path=str(base.path))
    words = ["backend=vllm", f"backend.command={standin_vllm}", "hardware=h100"]
    alone = pipeline.plan([f"model={adapted.path}", *words])
    named = pipeline.plan([base.override, f"model.adapter={adapted.path}", *words])
    assert (alone.engine, alone.obstacles) == (named.engine, named.obstacles)


def test_an_adapter_is_merged_before_quantizing(even, build, tmp_path):
    base = even("llama")
    adapted = adapt(base, tmp_path / "adapter", target_modules="all-linear")
    folder = build(base.override, f"model.adapter={adapted.path}", "dtype=int8")
    assert_only_projections_are_rounded(load(folder).model, adapted.model.merge_and_unload(), "int8")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("starcoder2", {"target_modules": ["embed_tokens"]}),  # its head is tied
        ("qwen2_moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),  # saved one by one
    ],
)
def test_an_adapter_whose_tensors_find_no_weight_is_refused_in_the_plan(even, refused, tmp_path, name, settings):
    adapted = adapt(even(name), tmp_path / "adapter", **settings)
    problems = refused("plan", *VLLM, "hardware=h100", even(name).override, f"model.adapter={adapted.path}")
    only_problem(problems, key="model.adapter")


@pytest.mark.parametrize("name", [*TRANSPOSED, "starcoder2"])
def test_layers_that_the_format_may_not_hold_refuse_the_build_but_not_a_forecast(even, refused, name):
    words = [*VLLM, even(name).override, "dtype=fp8", "hardware=h100"]
    only_problem(refused("build", *words), key="dtype.weights", fixes=[{"dtype.weights": "auto"}])
    assert pipeline.plan(words).forecast


def test_a_bare_config_of_any_architecture_has_a_forecast(even, tmp_path):
    shutil.copy(even("starcoder2").path / "config.json", tmp_path)
    assert pipeline.plan([*VLLM, f"model={tmp_path}", "dtype=fp8", "hardware=h100"]).forecast


def test_groups_must_divide_the_model(even, refused, tmp_path):
    problems = refused("build", *VLLM, even("llama").override, "dtype=int4", "dtype.group_size=64")
    only_problem(problems, key="dtype.group_size", value=64, fixes=[{"dtype.group_size": 32}])
    problems = refused("build", *VLLM, tiny.native(tmp_path, "llama").override, "dtype=int4")
    only_problem(problems, key="dtype.group_size", value=32, fixes=[{"dtype": "fp8"}])


def test_groups_must_divide_each_ranks_share(refused, tmp_path):
    base = tiny.native(tmp_path, "llama", hidden_size=128, num_attention_heads=4, intermediate_size=192)
    words = [*VLLM, base.override, "dtype=int4", "hardware=h100", "parallel.tp=2"]
    problem = only_problem(refused("plan", *words), key="parallel.tp", value=2)
    for fix in problem.fixes:
        pipeline.plan([*words, *(f"{key}={value}" for key, value in fix.items())])


@pytest.mark.parametrize(
    ("name", "words", "key"),
    [
        ("qwen3", ["dtype=int8", "hardware=b200"], "dtype.weights"),
        ("qwen3", ["dtype=int4", "dtype.group_size=16", "hardware=h100"], "dtype.group_size"),
        ("qwen3", ["dtype=int4", "dtype.compute=float32", "hardware=cpu"], "dtype.compute"),
        ("mixtral", ["dtype=fp8", "hardware=cpu"], "dtype.weights"),
    ],
)
def test_a_device_without_kernels_refuses_the_run(even, refused, name, words, key):
    find_problem(refused("run", *VLLM, even(name).override, *words), key=key)


@pytest.mark.slow
def test_a_run_loads_the_built_folder_and_is_the_rounded_reference(even, cli, standin_vllm, vllm_starts):
    words = ["backend=vllm", f"backend.command={standin_vllm}", "hardware=cpu", "generation.max_new_tokens=4"]
    outcome = cli(
        even("qwen3").override,
        "dtype=int4",
        *words,
        "evaluate.speed=false",
        "evaluate.max_kl=9",
        "evaluate.min_top1_agreement=0",
    )
    assert outcome.result["stages"]["build"]["path"] in vllm_starts()[0]["arguments"].values()
    assert outcome.result["metrics"]["rounded_kl"] < outcome.result["metrics"]["kl"] / 10


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_server_of_the_run_has_its_folder_layout_and_limits(even, cli, tmp_path, dtype):
    model = Path(shutil.copytree(even("qwen3").path, tmp_path / "model"))
    words = [*VLLM, f"model={model}", f"dtype={dtype}", "hardware=cpu", "parallel=tp2", "limits.max_seq_len=300"]
    built = cli("build", *words).result["stages"]["build"]
    record = Path("outputs/latest").resolve()
    shutil.rmtree(model)
    plan = resolve_target(str(record), ["serve.skip_gate=true"], (), ["serve"]).make_plan("build")
    assert (plan.stages["build"].path, plan.world_size, plan.engine.limits.max_seq_len) == (built["path"], 2, 300)
    assert not [note for note in plan.notes if "dtype.group_size" in note]


def test_a_replay_has_no_note_on_settings_that_only_its_record_states(even, cli):
    cli("build", *VLLM, even("qwen3").override, "dtype=int8", "hardware=cpu")
    replayed = cli("replay", "outputs/latest")
    assert "dtype.group_size" not in replayed.out + replayed.err


def test_headers_decide_before_a_download(even, build, refused, monkeypatch):
    monkeypatch.setattr(Folder, "is_local", lambda _, file: not file.endswith(".safetensors"))
    assert build(even("qwen2_moe").override, "dtype=fp8").is_dir()
    only_problem(refused("build", *VLLM, even("starcoder2").override, "dtype=fp8"), key="dtype.weights")
