"""`pipeline export` for vLLM: its --config file, script, image and manifests."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pipeline.backends.vllm.parsers import parser_flags
from pipeline.models import tokenizer
from tests import containers, tiny
from tests.backends.vllm.handover import KEY, config_of, export, files_with, script_words, started_export
from tests.models.test_adapters import adapt
from tests.problems import only_problem
from tests.vllm import vllm_run

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]  # PEFT's advice


def on_gpus(model, *words):
    return [model.override, "backend=vllm", "hardware=h100", *words]


def documents(folder):
    return {each["kind"]: each for each in yaml.safe_load_all((folder / "kubernetes.yaml").read_text())}


def test_an_export_of_a_run_is_verified_after_a_move_and_holds_no_path(
    cli, standin_vllm, own_llama, tmp_path_factory, monkeypatch
):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    settings = ("prompts.system=Be brief.", "prompts.template_args.tone=dry", "generation.repetition_penalty=1.6")
    cli("run", *vllm_run(own_llama, standin_vllm), "limits.max_seq_len=256", *settings)
    monkeypatch.setenv("PIPELINE_API_KEY", KEY)
    folder, _ = export(cli, "outputs/latest", "backend.command=absent")
    for private in (KEY, str(tmp_path_factory.getbasetemp()), sys.executable):
        assert files_with(private, folder) == []
    version = subprocess.check_output([standin_vllm, "--version"], text=True).strip().partition("+")[0]
    assert ("ARG", f"BASE_IMAGE=vllm/vllm-openai-cpu:v{version}") in containers.steps(folder)

    shutil.rmtree(own_llama.path)
    moved = folder.rename("moved here").absolute()
    with started_export(moved, standin_vllm) as server:
        assert server.post("/invocations", prompt="Hi").status_code == 401
        cli("verify", moved, server.where["url"])
        server.driver.terminate()
        server.driver.wait(60)


def test_one_node_and_several_get_valid_manifests_and_their_flags(cli, llama):
    single, _ = export(cli, *on_gpus(llama, "parallel.tp=2", "parallel.dp=2", "serve.port=9000"), to="single")
    manifest = containers.Manifest.of(single)
    assert manifest.resources("limits")["nvidia.com/gpu"] == 4
    assert manifest.secrets["PIPELINE_API_KEY"]["optional"] is False
    assert documents(single)["NetworkPolicy"]["spec"]["ingress"][0] == {"ports": [{"port": 9000}]}

    spread, _ = export(cli, *on_gpus(llama, "parallel.tp=2", "parallel.pp=2", "launch.nodes=2"), to="spread")
    found = documents(spread)
    group = found["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    (leader,) = group["leaderTemplate"]["spec"]["containers"]
    (worker,) = group["workerTemplate"]["spec"]["containers"]
    assert group["size"] == 2
    assert leader["resources"]["limits"]["nvidia.com/gpu"] == worker["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert "readinessProbe" in leader.keys() - worker.keys()
    assert found["Service"]["metadata"]["name"] != found["LeaderWorkerSet"]["metadata"]["name"]
    assert found["Service"]["spec"]["selector"]["leaderworkerset.sigs.k8s.io/worker-index"] == "0"

    first = script_words(spread, LWS_WORKER_INDEX="0", LWS_LEADER_ADDRESS="lead").stdout.split()
    second = script_words(spread, NODE_RANK="1", MASTER_ADDR="lead").stdout.split()
    assert {"--nnodes=2", "--node-rank=0", "--master-addr=lead"} <= set(first)
    assert set(second) - set(first) == {"--node-rank=1", "--headless"}
    assert script_words(spread).returncode
    assert "--network host --env NODE_RANK --env MASTER_ADDR" in (spread / "Dockerfile").read_text()
    assert "127.0.0.1" not in [
        line.partition("=")[2] for line in (spread / "serve.sh").read_text().splitlines() if line.startswith("export")
    ]

    # The validator has no schema for a LeaderWorkerSet, so its pods are checked as plain templates.
    templates = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": group[name]}
        for name in ("leaderTemplate", "workerTemplate")
    ]
    (spread / "kubernetes.yaml").write_text(yaml.safe_dump_all([*templates, found["Service"], found["NetworkPolicy"]]))
    containers.lint(single, spread)


def test_vllm_is_told_to_take_all_of_the_servers_stop_strings(cli, llama):
    folder, _ = export(cli, *on_gpus(llama, 'generation.stop=["a1","b1","c1","d1","e1"]'))
    assert "export VLLM_MAX_STOP_STRINGS=5" in (folder / "serve.sh").read_text().splitlines()


def test_nodes_that_cannot_share_the_ranks_are_refused(refused, llama):
    problems = refused("export", *on_gpus(llama, "parallel.tp=2", "launch.nodes=3"))
    only_problem(problems, key="launch.nodes", fixes=[{"launch.nodes": 1}, {"launch.nodes": 2}])


def test_the_script_and_the_container_need_a_key_off_loopback(cli, llama):
    folder, _ = export(cli, *on_gpus(llama))
    _, *in_container = json.loads(dict(containers.steps(folder))["ENTRYPOINT"])
    assert script_words(folder).returncode == 0
    for words in (in_container, ["--host=::"]):
        assert "PIPELINE_API_KEY" in script_words(folder, *words).stderr
        assert script_words(folder, *words, PIPELINE_API_KEY=KEY).stdout.split() == [
            "serve",
            "--config",
            "vllm.yaml",
            *words,
        ]
    subprocess.run([sys.executable, "-S", "-B", "-c", "import pipeline_guard.middleware"], cwd=folder, check=True)

    folder, _ = export(cli, *on_gpus(llama, "serve.allow_unauthenticated=true"), to="open")
    assert script_words(folder, *in_container).returncode == 0


def test_a_built_folder_and_the_files_of_options_travel(cli, own_llama, tmp_path):
    tuned = adapt(own_llama, tmp_path / "lora", target_modules="all-linear")
    template = tmp_path / "mine.jinja"
    template.write_text(tiny.TEMPLATE)
    options = (f"backend.options.chat_template={template}", f"serve.options.lora_modules=['extra={tuned.path}']")
    folder, _ = export(cli, *on_gpus(own_llama, f"model.adapter={tuned.path}", "dtype=int8", *options))
    config = config_of(folder)
    assert config["served-model-name"] == [f"{own_llama.path.name}+{tuned.path.name}"]
    assert "quantization_config" in json.loads((folder / config["model"] / "config.json").read_text())
    assert (folder / config["chat-template"]).read_text() == tiny.TEMPLATE
    assert (folder / config["lora-modules"][0].removeprefix("extra=") / "adapter_config.json").exists()
    assert files_with(str(tmp_path), folder / "model") == []
    assert str(tmp_path) not in json.dumps(config)


def test_each_serve_setting_is_followed_noted_or_refused(cli, refused, llama):
    words = ("serve.max_queue=5", "limits.max_batch_size=3", "serve.drain_timeout_s=7.5", "serve.max_body_mib=1")
    outcome = cli(
        "export", *on_gpus(llama, *words, "prefix_reuse=false", "serve.client_timeout_s=9", "serve.export_dir=made")
    )
    config = config_of(Path("made"))
    assert (config["max-num-queued-reqs"], config["shutdown-timeout"]) == (8, 8)
    assert config["no-enable-prefix-caching"] is True  # vLLM skips an entry that is false
    assert "max_new_tokens" not in config["override-generation-config"]
    assert json.loads(Path("made/guard.json").read_text())["max_body_bytes"] == 2**20
    assert "serve.client_timeout_s=9" in outcome.out + outcome.err
    assert [problem.fixes for problem in refused("export", *on_gpus(llama, "serve=triton"))] == [[{"serve": "openai"}]]
    assert "--max-num-seqs=3" in json.loads(cli("plan", *on_gpus(llama, *words), "--json").out)["commands"]["vLLM"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", (None, None)),
        ("""{# <tool_call> "arguments" <think> enable_thinking #}""", ("hermes", "qwen3")),
        ("""{# <tool_call> "arguments" <think> #}""", ("hermes", None)),
        ("""{# <tool_call> "arguments" <function= #}<think>""", ("qwen3_coder", "deepseek_r1")),
    ],
)
def test_parsers_follow_the_template(llama, source, expected):
    vocabulary = json.loads((llama.path / "tokenizer.json").read_text())
    think = vocabulary["added_tokens"][0] | {"id": len(vocabulary["model"]["vocab"]), "content": "<think>"}
    vocabulary["added_tokens"].append(think)
    files = {"tokenizer.json": vocabulary, tokenizer.CONFIG: {"chat_template": tiny.TEMPLATE + source}}
    flags = parser_flags(tokenizer.from_files({name: json.dumps(data).encode() for name, data in files.items()}))
    assert (flags.get("tool-call-parser"), flags.get("reasoning-parser")) == expected
