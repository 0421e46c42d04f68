"""Exports are made on a machine with no GPU and no TensorRT-LLM, then moved, and run where the stand-in is."""

import json
import re
import shlex
import string
import subprocess
from pathlib import Path

import pytest

from tests.trtllm import assert_tokens_equal, short_run

AWKWARD = "it's a $folder (1)"


def exported(cli, *words):
    cli("export", *words, "serve.export_dir=made", "serve.export_answers=true")
    return Path("made").rename(AWKWARD).absolute()


def printed(script):
    done = subprocess.run([script], capture_output=True, text=True, cwd="/", timeout=600)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.long
def test_the_script_builds_and_runs_what_the_plan_shows(cli, request, family):
    model = family("llama_tied")
    options = "backend.options={log_level:'a b;$c'}"
    words = [*short_run(model), "parallel.pp=3", "limits.max_batch_size=3", "generation.num_beams=2", options]
    shown = json.loads(cli("plan", *words, "--json").out)["commands"]
    assert shown["builder"] in cli("plan", *words).out
    folder = exported(cli, *words)
    script = " ".join((folder / "run.sh").read_text().replace("\\\n", "").split())
    assert all(command in script for command in shown.values())
    assert shlex.split(shown["builder"])[-1] == "a b;$c"

    request.getfixturevalue("toolchain")
    assert_tokens_equal(printed(folder / "run.sh"), model, num_beams=2)


@pytest.mark.slow
@pytest.mark.parametrize("how", [["prompts.system=Hi"], ["prompts.chat=false", "generation.skip_special_tokens=false"]])
def test_the_script_gives_the_rows_of_a_run(cli, request, family, how):
    words = [*short_run(family("chatglm3")), "generation.stop=e", *how]
    folder = exported(cli, *words)
    request.getfixturevalue("toolchain")
    rows = cli("run", *words).rows
    assert "stop" in {row["finish_reason"] for row in rows}
    assert printed(folder / "run.sh") == rows


@pytest.mark.slow
@pytest.mark.parametrize("skip_special", [True, False])
def test_the_script_decodes_a_leading_space_and_an_unknown_token_as_a_run_does(cli, request, family, skip_special):
    Path("letters.txt").write_text("\n".join(string.ascii_letters))
    words = [*short_run(family("chatglm3")), "prompts.file=letters.txt"]
    words.append(f"generation.skip_special_tokens={skip_special}")
    words.append("prompts.template_args.continue_final_message=true")
    folder = exported(cli, *words)
    request.getfixturevalue("toolchain")
    rows = cli("run", *words).rows
    assert any(row["text"].startswith(" ") for row in rows)
    assert any(0 in row["token_ids"] for row in rows)  # <unk>
    assert printed(folder / "run.sh") == rows


@pytest.mark.long
def test_trtllm_serve_is_told_each_value_once(cli, request, llama, monkeypatch):
    words = [llama.override, "backend=trtllm_torch", "parallel=tp2", "limits.max_seq_len=512"]
    words += ["serve.port=9000", "backend.options={kv_cache_config:{free_gpu_memory_fraction:0.5}}"]
    words.append("serve.model_name=team/our model")
    shown = json.loads(cli("plan", *words, "--json").out)["commands"]
    folder = exported(cli, *words)
    assert shown["exported"] in (folder / "serve.sh").read_text()
    assert shown["llm.yaml"] in (folder / "llm.yaml").read_text()
    flags = [word.partition("=")[0] for word in shlex.split(shown["exported"]) if word.startswith("--")]
    assert flags == ["--backend", "--host", "--port", "--served_model_name", "--extra_llm_api_options"]
    assert "Needs TensorRT-LLM 1.3 or later, for serve.model_name" in (folder / "serve.sh").read_text()

    (toolchain := request.getfixturevalue("toolchain")).install("1.3.0")
    toolchain.allow_spawning()
    monkeypatch.setenv("OMPI_MCA_rmaps_base_oversubscribe", "1")
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS")  # the script itself must turn it off
    (served,) = printed(folder / "serve.sh")
    assert served["name"] == "team/our model"
    expected = {"host": "127.0.0.1", "port": 9000, "tensor_parallel_size": 2, "dtype": "float32", "max_seq_len": 512}
    cache = {"max_tokens": 8 * 512, "enable_block_reuse": False, "free_gpu_memory_fraction": 0.5}
    assert (expected | {"kv_cache_config": cache}).items() <= served.items()


def test_trtllm_serve_1_2_is_given_the_sampler_that_takes_seeds(cli, llama):
    folder = exported(cli, llama.override, "backend=trtllm_torch")
    assert "sampler_type: TRTLLMSampler" in (folder / "llm.yaml").read_text()
    assert "Needs TensorRT-LLM 1.2, or a later one once sampler_type is removed" in (folder / "serve.sh").read_text()


@pytest.mark.long
def test_the_script_says_length_of_a_beam_that_was_cut_off(cli, request, llama, monkeypatch):
    folder = exported(cli, llama.override, "backend=trtllm", "dtype=fp32", "prompts.text=W", "generation.num_beams=2")
    request.getfixturevalue("toolchain")
    monkeypatch.setenv("STANDIN_TRTLLM_ROOM", "12")
    (row,) = printed(folder / "run.sh")
    assert (len(row["token_ids"]), row["finish_reason"]) == (4, "length")


def test_serve_sh_needs_clients_to_send_the_chat_settings_that_our_server_applies(cli, own_llama):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}{{ enable_thinking }}"
    (own_llama.path / "chat_template.jinja").write_text(template)
    chat = ["prompts.system=Be brief", "prompts.template_args.enable_thinking=false"]
    folder = exported(cli, own_llama.override, "backend=trtllm_torch", *chat)
    for name in ("serve.sh", "export.json"):
        text = (folder / name).read_text().replace("\\", "")
        assert '{"chat_template_kwargs": {"enable_thinking": false}}' in text
        assert "prompts.system in serve.yaml" in text
    assert "Be brief" in (folder / "serve.yaml").read_text()


def test_what_trtllm_serve_cannot_be_told_is_named(cli, own_llama):
    (own_llama.path / "generation_config.json").write_text('{"repetition_penalty": 1.1}')
    words = [own_llama.override, "generation.num_beams=2", "generation.max_new_tokens=7", "serve.max_queue=3"]
    said = " ".join(cli("export", *words, "backend=trtllm_torch", "prompts.chat=false").out.split())
    fields = json.loads(re.search(r"clients that send (\{.*?\})", said)[1])
    beams = {"use_beam_search": True, "best_of": 2}
    assert fields == {"max_tokens": 7, "temperature": 0, "repetition_penalty": 1.1} | beams
    assert ("serve.max_queue=3 has no effect" in said, "prompts.chat=false has no effect" in said) == (True, True)
    assert "serve.max_queue=3 has no effect: run.sh" in cli("export", *words, "backend=trtllm").out


def test_a_trainers_state_and_hidden_files_are_not_exported(cli, own_llama):
    needed = {file.name for file in own_llama.path.iterdir()}
    for name in (".env", "optimizer.pt", "rng_state.pth", "training_args.bin"):
        (own_llama.path / name).write_text("private")
    folder = exported(cli, own_llama.override, "backend=trtllm_torch")
    assert {file.name for file in (folder / "model").iterdir()} == needed


def test_a_hub_model_is_named_even_while_it_is_out_of_reach(cli):
    shown = json.loads(cli("plan", "backend=trtllm_torch", "model=llama7b", "hardware=l4", "--json").out)
    assert shown["commands"]["exported"].startswith("trtllm-serve ./Llama-2-7b")
    assert "--served_model_name" not in shown["commands"]["exported"]  # which 1.2.1 would refuse


@pytest.mark.long
def test_serve_sh_starts_every_replica_on_gpus_of_its_own(cli, request, llama, monkeypatch):
    folder = exported(cli, llama.override, "backend=trtllm_torch", "parallel.dp=2", "serve.port=9000")
    request.getfixturevalue("toolchain")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    assert sorted((each["port"], each["gpus"]) for each in printed(folder / "serve.sh")) == [(9000, "3"), (9001, "1")]

    # The pipes close only when the replica that did start has been stopped too.
    for name, value, said in (("STANDIN_TRTLLM_BUSY_PORT", "9001", "9001"), ("CUDA_VISIBLE_DEVICES", "3", "2 GPUs")):
        monkeypatch.setenv(name, value)
        failed = subprocess.run([folder / "serve.sh"], capture_output=True, text=True, timeout=600)
        assert (failed.returncode, said in failed.stderr) == (1, True)


def test_stopping_serve_sh_stops_every_replica(cli, llama, tmp_path, monkeypatch):
    folder = exported(cli, llama.override, "backend=trtllm_torch", "parallel.dp=2")
    (program := tmp_path / "trtllm-serve").write_text("#!/bin/sh\necho started\nexec sleep 60\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with subprocess.Popen([folder / "serve.sh"], stdout=subprocess.PIPE, text=True) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["started\n"] * 2
        script.terminate()
        assert script.communicate(timeout=30) == ("", None)  # the pipe closes when both have gone


def test_a_replica_of_several_ranks_is_given_so_many_gpus(cli, llama, tmp_path, monkeypatch):
    folder = exported(cli, llama.override, "backend=trtllm_torch", "parallel=tp2", "parallel.dp=2")
    (program := tmp_path / "trtllm-serve").write_text('#!/bin/sh\necho "[$CUDA_VISIBLE_DEVICES]"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert sorted(printed(folder / "serve.sh")) == [[0, 1], [2, 3]]


@pytest.mark.long
def test_the_script_prints_the_answers_that_it_has_and_names_the_prompts_that_failed(cli, request, llama, monkeypatch):
    Path("prompts.json").write_text(json.dumps(["W" * 26, "W", "W" * 17]))
    words = [llama.override, "backend=trtllm", "dtype=fp32", "prompts.file=prompts.json"]
    folder = exported(cli, *words, "generation.max_new_tokens=4")
    request.getfixturevalue("toolchain")
    monkeypatch.setenv("STANDIN_TRTLLM_ROOM", "20")
    done = subprocess.run([folder / "run.sh"], capture_output=True, text=True, timeout=600)
    assert (done.returncode, [json.loads(line)["index"] for line in done.stdout.splitlines()]) == (1, [1])
    assert ("Prompt 0 failed" in done.stderr, "Prompt 2 was cut short" in done.stderr) == (True, True)
