"""Compose files and Kubernetes manifests are read as YAML."""

import json
from pathlib import Path

import pytest
import yaml

from tests.importing.conftest import QWEN, on_one_line, report, settings, undecided

COMPOSE = """\
# An inference host (see the runbook)
x-common: &common
  image: vllm/vllm-openai:${TAG:-latest}
services:
  proxy:
    image: nginx
    command: nginx -g 'daemon off;'
  llm:
    <<: *common
    environment:
      HF_TOKEN: SECRET
      SIZE: 2
    volumes:
      - ./conf:/conf:ro
"""
KUBERNETES = f"""\
apiVersion: v1
kind: Secret
metadata: {{name: keys}}
stringData: {{key: SECRET, other.yaml: SECRET}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{name: llm}}
data:
  size: "2"
  c.yaml: |
    model: {QWEN}
    tensor-parallel-size: 2
---
apiVersion: apps/v1
kind: Deployment
spec:
  replicas: 3
  template:
    spec:
      containers:
      - image: vllm/vllm-openai:v0.11.0
        env:
        - {{name: MODEL, value: {QWEN}}}
        - {{name: VLLM_API_KEY, value: SECRET}}
        - {{name: SIZE, valueFrom: {{configMapKeyRef: {{name: llm, key: size}}}}}}
        - {{name: GPUS, valueFrom: {{secretKeyRef: {{name: keys, key: key}}}}}}
"""


def indented(text, spaces):
    return "\n".join(" " * spaces + line for line in text.splitlines())


@pytest.mark.parametrize(
    "service",
    [
        f"command: --model {QWEN} -tp 2 --api-key SECRET",
        f"command: >\n  --model {QWEN}\n  -tp 2",
        f"command: |\n  {QWEN} \\\n  -tp ${{TP:-2}}\n  --api-key ${{API_KEY:-SECRET}}",
        f'command: ["--model", "{QWEN}", "-tp", 2]',
        f"command:\n- {QWEN}\n- --tensor-parallel-size=${{FROM_FILE}}",
        f"entrypoint: python3 -m vllm.entrypoints.openai.api_server\ncommand: --model {QWEN} -tp 2",
        f'entrypoint: [bash, -c]\ncommand: ["pip install x && exec vllm serve {QWEN} -tp $$SIZE"]',
        "command: --config /conf/c.yaml",
    ],
)
def test_a_compose_service_is_its_command(imported, planned, service):
    Path("deploy/conf").mkdir(parents=True)
    Path("deploy/conf/c.yaml").write_text(f"model: {QWEN}\ntensor_parallel_size: 2")
    Path("deploy/.env").write_text("FROM_FILE=2 # two GPUs\n")
    outcome = imported(COMPOSE + indented(service, 4), name="deploy/compose.yaml")
    assert planned("model.source", "parallel.tp") == {"model.source": QWEN, "parallel.tp": 2}
    assert on_one_line(outcome.err, ("line 6", "nginx"))
    assert "SECRET" not in outcome.out + outcome.err
    assert report("deploy/compose.yaml").unknown == []


@pytest.mark.parametrize(
    "container",
    [
        f'args: [--model, {QWEN}, -tp, "2", --api-key, SECRET]',
        "command: [vllm, serve]\nargs:\n- $(MODEL)\n- -tp\n- $(SIZE)",
        f"args: >\n  --model {QWEN}\n  -tp 2",
        f'command: ["/bin/sh", "-c"]\nargs:\n- >-\n  vllm serve {QWEN}\n  -tp 2\n  --api-key $VLLM_API_KEY',
        "command:\n- bash\n- -c\n- |\n  echo $(date)\n  vllm serve $MODEL \\\n    -tp ${SIZE:-1}",
        "args: [--config, /etc/vllm/c.yaml]",
    ],
)
def test_a_kubernetes_container_is_its_command(imported, planned, container):
    outcome = imported(KUBERNETES + indented(container, 8), name="llm.yaml")
    assert planned("model.source", "parallel.tp") == {"model.source": QWEN, "parallel.tp": 2}
    assert on_one_line(outcome.err, ("line 22", "3 replicas"))
    assert "SECRET" not in outcome.out + outcome.err
    assert report("llm.yaml").unknown == []


@pytest.mark.parametrize(
    "container",
    [
        "args: [a/b, -tp, $(GPUS)]",
        "args: [a/b, -tp, $(VLLM_API_KEY)]",
        "envFrom: [secretRef: {name: keys}]\ncommand: [sh, -c, 'vllm serve a/b -tp ${TP:-1}']",
    ],
)
def test_what_the_cluster_sets_is_not_guessed(imported, container):
    outcome = imported(KUBERNETES + indented(container, 8), name="llm.yaml")
    assert undecided(outcome) == ["parallel.tp"]
    assert "SECRET" not in outcome.out + outcome.err


def test_yaml_is_known_by_its_text_and_takes_variables(imported):
    text = COMPOSE + "    command: a/b -tp ${TP} --served-model-name 1.10"
    assert undecided(imported(text, name="stack")) == ["parallel.tp"]
    for same in (text, json.dumps(yaml.safe_load(text), indent=1)):
        imported(same, name="stack", before=["TP=4"])
        assert settings("parallel.tp", "serve.model_name") == {"parallel.tp": 4, "serve.model_name": "1.10"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("services:\n  a: [\n key: 'SECRET", "YAML at line 3"),
        ("model: a/b\napi-key: SECRET", "vllm serve --config"),
        ("apiVersion: v1\nimage: {{ .Values.image }}", "helm template"),
        ("services:\n  a:\n    image: mine\n    command: --model a/b", " mine"),
        ("services:\n  a:\n    command: vllm serve 'SECRET", "quote"),
        ("services:\n  a:\n    command: vllm serve ${A", "`${`"),
        ("services: &a {a: *a}", "YAML"),
        ("containers: [{args: [{a: b}], env: 3, envFrom: [4]}]", "convert_checkpoint.py"),
    ],
)
def test_yaml_that_cannot_be_imported_is_refused_as_yaml(refusal, text, said):
    Path("a.yaml").write_text(text)
    refused = refusal("import", "a.yaml")
    assert said in refused
    assert "SECRET" not in refused
