"""The flags and config files of `vllm serve` and `trtllm-serve`, through to the plan."""

from pathlib import Path

import pytest
import yaml

from pipeline.backends.vllm import reserved_flags
from pipeline.importing.left_out import NO_COUNTERPART
from tests.importing.conftest import QWEN, in_one_note, on_one_line, report, settings, steps_of, undecided

VLLM, TRTLLM = f"vllm serve {QWEN}", f"trtllm-serve {QWEN}"
CONFIG = f"""
model: {QWEN}
tensor-parallel-size: 2
port: 81
api-key: [SECRET]
enable-prefix-caching: false
trust-remote-code: false
speculative-config: {{method: ngram, num_speculative_tokens: 3}}
"""


def speculating(**config):
    """Returns the settings of a recipe that leaves this speculation to vLLM."""
    options = {"generation-config": "auto", "reasoning-parser": "", "speculative-config": config}
    return {"speculate.name": "off", "speculate.model": None, "serve.options": options}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (VLLM, {"backend.name": "vllm", "limits.max_seq_len": 40960}),
        (f"{VLLM} -dp 2", {"parallel.dp": 2}),
        (f"{VLLM} --data-parallel-size=3", {"parallel.dp": 3}),
        (f"{VLLM} --no-enable-prefix-caching", {"prefix_reuse": False}),
        (f"{VLLM} --enable-prefix-caching", {"prefix_reuse": True}),
        (f"{VLLM} --load-format dummy", {"model.weights": "random"}),
        (f"{VLLM} --load-format safetensors", {"model.weights": "pretrained"}),
        (f"{VLLM} --max-model-len auto", {"limits.max_seq_len": 40960}),
        (f"{VLLM} --max-model-len -1 --max-num-seqs 256", {"limits.max_seq_len": 40960}),
        (
            f"{VLLM} --kv-cache-dtype fp8_e4m3 --enable-prefix-caching",
            {"dtype.kv_cache": "fp8", "backend.name": "vllm", "prefix_reuse": True},
        ),
        (f"{VLLM} --kv-cache-dtype fp8 --spec-method ngram", {"dtype.kv_cache": "fp8", "speculate.name": "ngram"}),
        (
            f"{VLLM} --speculative-config.method ngram -sc.num_speculative_tokens=4",
            {"speculate.name": "ngram", "speculate.max_guesses": 4},
        ),
        (
            f"""{VLLM} --speculative-config '{{"method": "eagle3", "model": "a/b", "num_speculative_tokens": 2}}'""",
            {"speculate.name": "off", "speculate.model": None},
        ),
        (
            f"""{VLLM} --default-chat-template-kwargs '{{"enable_thinking": false, "a": {{"b": ["${{x}}", "1"]}}}}'""",
            {"prompts.template_args": {"enable_thinking": False, "a": {"b": ["${x}", "1"]}}},
        ),
        (
            f"""{VLLM} --override-generation-config '{{"temperature": 0.6, "top_k": -1, "top_p": 0.9}}'""",
            {"generation.temperature": 0.6, "generation.top_k": 0, "generation.top_p": 0.9, "generation_config": True},
        ),
        (
            f"{VLLM} --generation-config vllm --override-generation-config.min_p 0.1",
            {"generation.temperature": 1, "generation.min_p": 0.1, "generation_config": False},
        ),
        (
            f"{TRTLLM} --tp_size 2 --ep_size 2 --enable_chunked_prefill --kv_cache_dtype fp8",
            {
                "backend.options": {"moe_expert_parallel_size": 2, "enable_chunked_prefill": True},
                "dtype.kv_cache": "fp8",
            },
        ),
        (f"{TRTLLM} --tp_size 2 --enable_attention_dp", {"backend.options": {"enable_attention_dp": True}}),
        (f"{TRTLLM} --max_beam_width 2", {"generation.num_beams": 2, "generation.temperature": 0}),
        (f"{TRTLLM} --generation-config auto", {"generation_config": True}),
        (
            f"python quantize.py --model_dir {QWEN} --qformat fp8 --kv_cache_dtype fp8; trtllm-build --workers 2",
            {"dtype.weights": "fp8", "backend.name": "tensorrt", "backend.options": None},
        ),
        (f"python quantize.py --model_dir {QWEN} --kv_cache_dtype fp8", {"dtype.kv_cache": "fp8"}),
    ],
)
def test_a_flag_reaches_the_plan(imported, planned, script, expected):
    said = imported(script).err
    assert planned(*expected) == expected
    assert NO_COUNTERPART not in said
    assert [flag for step in steps_of(script) for flag in step.left_out] == []


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("trtllm-serve a/b --hf_revision v2", {"model.revision": "v2"}),
        (
            """vllm serve a/b --speculative-config '{"model": "a/small", "num_speculative_tokens": 5}'""",
            speculating(model="a/small", num_speculative_tokens=5),
        ),
        ("vllm serve a/b --speculative-config.model a/EAGLE-b", speculating(model="a/EAGLE-b")),
        ("vllm serve a/b --speculative-model '[ngram]'", {"speculate.name": "ngram", "speculate.model": None}),
    ],
)
def test_a_flag_that_names_something_on_the_hub_becomes_its_setting(imported, script, expected):
    imported(script)
    assert settings(*expected) == expected


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve --language-model-only gpt2",
        "vllm serve --headless gpt2",
        "vllm serve -ep gpt2",
        "vllm serve --disable-access-log-for-endpoints /health gpt2",
        "vllm serve --a-switch-of-next-year ./gpt2",
        "docker run --rm vllm/vllm-openai-cpu:latest-x86_64 gpt2",
        "docker run -v ./start.sh:/start.sh vllm/vllm-openai-rocm --model gpt2",
        "docker run -it --gpus all --entrypoint vllm vllm/vllm-openai serve gpt2",
        "docker run --entrypoint=/bin/bash vllm/vllm-openai -c 'vllm serve gpt2'",
        "docker run --entrypoint '' vllm/vllm-openai vllm serve gpt2",
    ],
)
def test_the_model_is_found(imported, script):
    assert undecided(imported(script)) == []
    assert yaml.safe_load(Path("recipe.yaml").read_text())["model"] in (
        "gpt2",
        {"source": "gpt2"},
        {"source": "./gpt2"},
    )


@pytest.mark.parametrize(
    ("script", "kind", "facts"),
    [
        (VLLM, "differences", ("generation_config.json", "generation.temperature=1")),
        (f"{VLLM} --generation-config vllm", "differences", ("temperature 1", "generation.temperature=0")),
        (VLLM, "differences", ("1,024", "limits.max_batch_size")),
        (TRTLLM, "differences", ("2,048", "limits.max_seq_len=max")),
        (f"{VLLM} --max-model-len auto", "differences", ("--max-model-len auto", "pipeline plan")),
        (f"{VLLM} --speculative-config '{{method: ngram}}'", "unknown", ("--speculative-config", "JSON object")),
        (f"{VLLM} --override-generation-config $G", "unknown", ("--override-generation-config", "$G")),
        (f"{VLLM} --lora-modules support", "unknown", ("--lora-modules support", "NAME=PATH")),
        (f"{VLLM} --generation-config absent", "unknown", ("--generation-config", "absent/generation_config.json")),
    ],
)
def test_what_differs_or_cannot_be_decided_is_said(imported, script, kind, facts):
    assert on_one_line(imported(script).err, facts)
    assert in_one_note(getattr(report(), kind), facts)


def test_a_draft_model_plans(imported, planned, llama, own_llama):
    imported(f"vllm serve {llama.path} --spec-model {own_llama.path} --spec-tokens 3")
    expected = speculating(model=str(own_llama.path), num_speculative_tokens=3)
    assert planned(*expected) == expected


def test_an_int8_cache_is_not_told_to_be_fp8(imported, planned):
    said = imported(f"python quantize.py --model_dir {QWEN} --kv_cache_dtype int8").err
    assert "--kv_cache_dtype int8" in said
    assert "fp8" not in said
    assert planned("dtype.kv_cache") == {"dtype.kv_cache": "auto"}


@pytest.mark.parametrize(
    "lines",
    [
        ["vllm serve --config conf/c.yaml --port 82"],
        ["cd conf", "python -m vllm.entrypoints.openai.api_server --port 82 --config=c.yaml"],
        ['docker run -v "$(pwd)/conf":/etc/v:ro vllm/vllm-openai --config /etc/v/c.yaml --port 82'],
        [
            "N=2; cat > made.yaml <<EOF",
            CONFIG.replace("size: 2", "size: $N"),
            "EOF",
            "cat >> made.yaml <<EOF\nport: 82\nEOF",
            "docker run -v ./made.yaml:/c.yaml vllm/vllm-openai --config /c.yaml",
        ],
    ],
)
def test_vllms_config_file_is_read_and_the_command_line_wins(imported, planned, lines):
    Path("conf").mkdir()
    Path("conf/c.yaml").write_text(CONFIG)
    outcome = imported(*lines)
    expected = {"model.source": QWEN, "parallel.tp": 2, "serve.port": 82, "prefix_reuse": False}
    expected |= {"model.trust_remote_code": False, "speculate.name": "ngram", "speculate.max_guesses": 3}
    assert planned(*expected) == expected
    assert "SECRET" not in outcome.out + outcome.err


def test_a_containers_path_is_not_read_from_this_machine(imported, tmp_path):
    Path("c.yaml").write_text(CONFIG)
    assert undecided(imported(f"docker run vllm/vllm-openai --config {tmp_path}/c.yaml")) == ["model.source"]


def test_an_unknown_value_in_a_config_file_is_not_guessed(imported):
    outcome = imported("cat > c.yaml <<EOF", "port: 81", "tensor_parallel_size: $N", "EOF", f"{VLLM} --config c.yaml")
    assert (undecided(outcome), settings("serve.port")) == (["parallel.tp"], {"serve.port": 81})


def test_a_folder_of_generation_settings_replaces_the_models(imported, planned):
    Path("g").mkdir()
    Path("g/generation_config.json").write_text('{"temperature": 0.3, "top_p": 0.5, "bos_token_id": 1}')
    imported(f"{VLLM} --generation-config g --override-generation-config.top_p 0.8")
    expected = {"generation.temperature": 0.3, "generation.top_p": 0.8, "generation_config": False}
    assert planned(*expected) == expected


def test_trtllm_serves_file_becomes_settings_and_options(imported, planned):
    Path("llm.yaml").write_text(
        "tensor_parallel_size: 2\nmax_batch_size: 4\nmax_num_tokens: 64\ndtype: bfloat16\n"
        "kv_cache_config: {enable_block_reuse: false}\ncuda_graph_config: {batch_sizes: [1, 2]}\n"
        "env_overrides: {HF_TOKEN: SECRET}\n"
    )
    outcome = imported(f"{TRTLLM} --extra_llm_api_options llm.yaml --max_batch_size 8 --free_gpu_memory_fraction 0.8")
    options = {
        "kv_cache_config": {"enable_block_reuse": False, "free_gpu_memory_fraction": 0.8},
        "cuda_graph_config": {"batch_sizes": [1, 2]},
    }
    expected = {"parallel.tp": 2, "dtype.compute": "bfloat16", "backend.options": options}
    assert planned(*expected) == expected
    assert "limits.max_batch_size" in undecided(outcome)
    assert in_one_note(report().unknown, ("--max_batch_size 8", "max_batch_size: 4"))
    assert "SECRET" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    "config", ["api-key: 'SECRET\nport: [", "SECRET", "- SECRET", "a: &a [*a]", "a: !!binary aGk="]
)
def test_a_broken_config_file_is_named_and_not_quoted(imported, config):
    Path("c.yaml").write_text(config)
    outcome = imported(f"{VLLM} --config c.yaml")
    assert in_one_note(report().unknown, ("--config", "c.yaml"))
    assert "SECRET" not in outcome.err


@pytest.mark.parametrize(
    "flags",
    [
        """--default-chat-template-kwargs '{"api_key": "SECRET", "tools": [{"password": "SECRET"}]}'""",
        "--default-chat-template-kwargs.token SECRET",
        """--kv-transfer-config '{"password": "SECRET"}' --speculative-config '{"password": "SECRET"}'""",
        "--lora-modules a=https://me:SECRET@example.org/lora",
        "'--api-key SECRET'",
        "--hf-tok SECRET/x",
    ],
)
def test_no_secret_in_a_servers_flags_is_printed(imported, flags):
    for model in ("a/b", ""):
        outcome = imported(f"vllm serve {model} {flags}")
        assert "SECRET" not in outcome.out + outcome.err


@pytest.mark.long
def test_no_flag_becomes_a_backend_option_that_a_plan_refuses():
    flags = [f"--{name}" for name in (*reserved_flags.SETTING_BY_FLAG, *reserved_flags.REASON_BY_FLAG)]
    for flag in [*flags, *(f"-{name}" for name in reserved_flags.SHORT_FLAGS)]:
        (step,) = steps_of(f"{VLLM} {flag} 2")
        options = [key.removeprefix("backend.options.") for key in step.given if key.startswith("backend.options.")]
        assert not any(map(reserved_flags.reserved_flag, options)), flag


def test_a_flag_with_no_setting_keeps_its_value(imported):
    imported(
        f"{VLLM} --seed 3 -O2 --no-async-scheduling -cc.pass_config.fuse_act_quant false --max-num-batched-tokens 8k "
        """--cudagraph-capture-sizes 1 2 --allowed-origins '["*"]' --limit-mm-per-prompt '{"image": 0}'"""
    )
    assert settings("backend.options")["backend.options"] == {
        "seed": 3,
        "optimization-level": 2,
        "async-scheduling": False,
        "compilation-config": {"pass_config": {"fuse_act_quant": False}},
        "max-num-batched-tokens": "8k",
        "cudagraph-capture-sizes": ["1", "2"],
        "allowed-origins": '["*"]',
        "limit-mm-per-prompt": {"image": 0},
    }
