"""A model folder gives its reference's tokens, or is refused by name before any work."""

import codecs
import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pipeline
from pipeline.evaluation.reference import ReferenceRequest
from pipeline.evaluation.reference.models import load_reference
from pipeline.models.hub import open_folder
from pipeline.models.weights import weight_files
from tests import tiny

IDS = list(range(5, 45))


def checkpoint_bytes(folder):
    run = pipeline.run([f"model={folder}"], until="convert")
    return Path(run.stages["convert"].path, "rank0.safetensors").read_bytes()


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.model.state_dict().items()}


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("pickle-ran").resolve(),)


def sharded_safetensors(model):
    model.model.save_pretrained(model.path, max_shard_size="200KB")
    assert len(list(model.path.glob("*.safetensors"))) > 2


def bin_beside_training_args(model):
    torch.save(model.model.state_dict(), model.path / "pytorch_model.bin")
    (model.path / "training_args.bin").write_bytes(pickle.dumps(Payload()))


def bin_from_before_zip_files(model):
    torch.save(model.model.state_dict(), model.path / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def bin_of_views_and_parameters(model):
    state = {}
    for name, tensor in state_of(model).items():
        padded = torch.cat([torch.zeros(3), tensor.t().flatten()])
        state[name] = torch.nn.Parameter(padded[3:].view(tensor.t().shape).t())
    torch.save(state, model.path / "pytorch_model.bin")


def symbolic_links(model):
    save_file(state_of(model), model.path.parent / "blob")
    (model.path / "model.safetensors").symlink_to("../blob")


def config_saved_on_windows(model):
    save_file(
        state_of(model) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
        model.path / "model.safetensors",
    )
    config = model.path / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize(
    "save",
    [
        sharded_safetensors,
        bin_beside_training_args,
        bin_from_before_zip_files,
        bin_of_views_and_parameters,
        symbolic_links,
        config_saved_on_windows,
    ],
)
def test_however_the_weights_are_saved_the_checkpoint_is_the_same(llama, own_llama, save):
    (own_llama.path / "model.safetensors").unlink()
    save(own_llama)
    assert checkpoint_bytes(own_llama.path) == checkpoint_bytes(llama.path)
    assert not Path("pickle-ran").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_bin_files(own_llama, dtype):
    half = {name: tensor.to(dtype) for name, tensor in state_of(own_llama).items()}
    save_file({name: tensor.float() for name, tensor in half.items()}, own_llama.path / "model.safetensors")
    expected = checkpoint_bytes(own_llama.path)
    (own_llama.path / "model.safetensors").unlink()
    torch.save(half, own_llama.path / "pytorch_model.bin")
    assert checkpoint_bytes(own_llama.path) == expected


def rewrite(file, change):
    return lambda model: (model.path / file).write_bytes(change((model.path / file).read_bytes()))


def configure(**changes):
    return lambda model: tiny.edit_json(model.path / "config.json", **changes)


def with_tensors(**changes):
    def change(model):
        state = state_of(model) | {name.replace("__", "."): tensor for name, tensor in changes.items()}
        save_file({name: t for name, t in state.items() if t is not None}, model.path / "model.safetensors")

    return change


def as_bin(change):
    def save(model):
        (model.path / "model.safetensors").unlink()
        torch.save(model.model.state_dict(), model.path / "pytorch_model.bin")
        rewrite("pytorch_model.bin", change)(model)

    return save


def renamed(name):
    return lambda model: (model.path / "model.safetensors").rename(model.path / name)


def without_a_shard(model):
    (model.path / "model.safetensors").unlink()
    sharded_safetensors(model)
    next(model.path.glob("model-00002*")).unlink()


def with_pickled_code(model):
    (model.path / "model.safetensors").unlink()
    torch.save(state_of(model) | {"extra": Payload()}, model.path / "pytorch_model.bin")


def with_a_broken_link(model):
    (model.path / "model.safetensors").unlink()
    (model.path / "model.safetensors").symlink_to("../../blobs/gone")


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12345\n"
YARN = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (rewrite("model.safetensors", lambda _: LFS), "model.safetensors is a Git LFS pointer"),
        (rewrite("tokenizer.json", lambda _: LFS), "tokenizer.json is a Git LFS pointer"),
        (rewrite("model.safetensors", lambda data: data[: len(data) // 2]), "model.safetensors is incomplete"),
        (rewrite("model.safetensors", lambda _: b""), "has no safetensors header"),
        (rewrite("model.safetensors", lambda _: b"<!DOCTYPE html>"), "has no safetensors header"),
        (rewrite("config.json", lambda data: data[:50]), "config.json is not valid JSON"),
        (rewrite("tokenizer.json", lambda data: data[:500]), "tokenizer.json is not valid JSON"),
        (as_bin(lambda data: data[: len(data) // 2]), "pytorch_model.bin is incomplete"),
        (without_a_shard, "is missing model-00002-of"),
        (with_pickled_code, "holds more than weights"),
        (with_a_broken_link, "broken symbolic link"),
        (renamed("m.gguf"), "only m.gguf"),
        (lambda model: (model.path / "config.json").unlink(), "has no config.json"),
        (lambda model: (model.path / "tokenizer.json").unlink(), "has no tokenizer"),
        (with_tensors(lm_head__weight=None), "lacks 1 tensor: lm_head.weight"),
        (with_tensors(model__layers__0__self_attn__q_proj__bias=torch.ones(96)), "left over: model.layers.0.self_attn"),
        (with_tensors(lm_head__weight=torch.ones(331, 96, dtype=torch.int8)), "that its config does not declare"),
        (configure(num_hidden_layers=2), "9 tensors left over"),
        (configure(vocab_size=400), "is [331, 96], not [400, 96]"),
        (configure(quantization_config={"quant_method": "hqq"}), "declares hqq"),
        (configure(model_type="phimoe"), 'model_type="phimoe"'),
        (configure(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (configure(rope_parameters={"rope_type": "longrope"}), 'rope_type="longrope"'),
        (configure(rope_parameters=None, rope_scaling={"type": "novel", "factor": 2}), 'type="novel"'),
        (configure(rope_parameters=YARN | {"llama_4_scaling_beta": 0.1}), "llama_4_scaling_beta"),
        (configure(rope_parameters={"rope_type": "linear"}), "has no factor"),
        (configure(rope_scaling={"type": "linear", "factor": 2}, rope_parameters={"rope_theta": 5}), "has both"),
        (configure(partial_rotary_factor=0.5), "partial_rotary_factor=0.5"),
        (configure(sliding_window=16), "sliding_window=16"),
        (configure(hidden_act="relu2"), 'hidden_act="relu2"'),
        (configure(num_hidden_layers=2_000_000_000), "num_hidden_layers=2000000000"),
        (configure(dtype=["float16"]), 'dtype=["float16"]'),
        (lambda model: tiny.save_tokenizer(model.path, added_tokens_decoder=3), "added_tokens_decoder=3"),
        (lambda model: tiny.save_tokenizer(model.path, chat_template="{{ 1 / 0 }}"), "The chat template failed"),
        (renamed("model.fp16.safetensors"), "rename it to model.safetensors"),
        (renamed("model-00001-of-00002.safetensors"), "Download the .index.json"),
        (configure(hidden_size="96"), 'hidden_size="96"'),
        (configure(num_key_value_heads=4), "do not fit together"),
        (configure(auto_map={"AutoModelForCausalLM": "x.Y"}, scale_depth=1.4), "scale_depth"),
    ],
)
def test_a_broken_or_unsupported_folder_is_refused_by_name(refusal, own_llama, harm, said):
    harm(own_llama)
    assert said in refusal(own_llama.override, "backend=numba")
    assert not Path("pickle-ran").exists()


def test_a_path_that_is_not_a_model_folder(refusal, own_llama):
    assert "is not a folder" in refusal("model=./My Models/x (1)")
    assert "Give the folder" in refusal(f"model={own_llama.path}/model.safetensors")
    assert str(own_llama.path) in refusal(f"model={own_llama.path.parent}")
    shutil.copytree(own_llama.path, "My Models/x (1)")
    assert pipeline.plan(["model.source=My Models/x (1)"]).source.name == str(Path("My Models/x (1)").resolve())


def test_a_pasted_address_is_told_its_id(refusal):
    assert "model.source=org/name." in refusal("model=https://huggingface.co/org/name/tree/main")


def test_null_fields_and_named_templates_in_a_tokenizers_config(own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    expected = pipeline.plan([own_llama.override]).prompts
    templates = {"tool_use": "", "default": tiny.TEMPLATE}
    tiny.save_tokenizer(own_llama.path, chat_template=templates, auto_map=None, added_tokens_decoder=None)
    assert pipeline.plan([own_llama.override]).prompts == expected


def test_a_field_that_nothing_reads_is_mentioned(own_llama):
    configure(my_training_flag=True)(own_llama)
    assert "my_training_flag" in pipeline.plan([own_llama.override]).notes[0]


@pytest.mark.parametrize("name", ["baichuan1_7b", "baichuan2_13b", "chatglm2", "chatglm3", "gpt2"])
def test_the_reference_reads_the_published_layout(family, name):
    model = family(name)
    variant = pipeline.plan([model.override]).engine.model.variant
    job = ReferenceRequest(str(model.path), weight_files(open_folder(str(model.path))), None, variant, "float32", {})
    np.testing.assert_allclose(tiny.Tiny(model.path, load_reference(job)).logits(IDS), model.logits(IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "plain", "marked"),
    [
        ("model.safetensors", "^", "module."),
        ("pytorch_model.bin", "^", "_orig_mod.module."),
        ("model.safetensors", r"(?<=\d\.)", "_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_the_marks_of_pytorchs_wrappers_are_dropped(llama, own_llama, refusal, file, plain, marked):
    (own_llama.path / "model.safetensors").unlink()
    state = {re.sub(plain, marked, name): tensor for name, tensor in state_of(llama).items()}
    save = save_file if file.endswith("safetensors") else torch.save
    save(state, own_llama.path / file)
    assert marked.partition(".")[0] in pipeline.plan([own_llama.override]).notes[0]
    assert checkpoint_bytes(own_llama.path) == checkpoint_bytes(llama.path)
    job = ReferenceRequest(str(own_llama.path), [file], None, "", "float32", {})
    np.testing.assert_allclose(tiny.Tiny(None, load_reference(job)).logits(IDS), llama.logits(IDS), atol=1e-4)
    save(state | state_of(llama), own_llama.path / file)
    assert "which are one tensor" in refusal(own_llama.override)


def test_the_reference_shares_no_code_with_the_converter():
    folder = Path(pipeline.__file__).with_name("evaluation") / "reference"
    source = (folder / "models.py").read_text() + (folder / "dequantize.py").read_text()
    assert [line for line in source.splitlines() if "import" in line and "pipeline" in line] == [
        "from pipeline.evaluation.reference import ReferenceRequest",
        "from pipeline.evaluation.reference.dequantize import Dequantizer, is_renamed_expert, standardize_experts",
    ]


def test_a_version_that_config_json_does_not_give(tmp_path, refusal):
    model = tiny.chatglm(tmp_path / "glm", 3, rope_ratio=50)
    configure(_name_or_path="checkpoint-500")(model)
    assert "model.variant=chatglm2 or model.variant=chatglm3" in refusal(model.override)
    assert pipeline.plan([model.override, "model.variant=chatglm3"]).engine.model.rope.theta == 500_000
    (model.path / "tokenization_chatglm.py").write_text('role_special_tokens = ["<|user|>"]')
    assert pipeline.plan([model.override]).engine.model.variant == "chatglm3"

    model = tiny.baichuan(tmp_path / "baichuan", 1, 13)
    assert "taken for v1_13b" in pipeline.plan([model.override]).notes[0]
    (model.path / "modeling_baichuan.py").write_text("class NormHead: lm_head = alibi_mask = None")
    assert pipeline.plan([model.override]).engine.model.variant == "v2_13b"


def test_a_baichuan_1_fine_tune_with_added_tokens_keeps_its_plain_head():
    shape = pipeline.plan(["model=baichuan13b"]).settings["model.shape"]
    Path("tuned").mkdir()
    for vocab, variant in ((64_016, "v1_13b"), (125_696, "v2_13b")):
        Path("tuned/config.json").write_text(json.dumps(shape | {"vocab_size": vocab, "num_hidden_layers": 1}))
        plan = pipeline.plan(["model=./tuned", "model.weights=random", "hardware.memory_gib=200"])
        assert plan.engine.model.variant == variant


def test_a_baichuan_of_a_published_width_has_that_models_positions():
    """Tools that save a fine-tune add position fields to its config, and so the fields do not tell."""
    shape = pipeline.plan(["model=baichuan13b"]).settings["model.shape"]
    Path("tuned").mkdir()
    Path("tuned/config.json").write_text(json.dumps(shape | {"max_position_embeddings": 4096, "num_hidden_layers": 1}))
    plan = pipeline.plan(["model=./tuned", "model.weights=random", "hardware.memory_gib=200"])
    assert plan.engine.model.positions == "alibi"
