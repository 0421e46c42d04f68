"""Checks of an export's Dockerfile and manifest, and its steps carried out without Docker."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import yaml

_BIN = Path(sys.executable).parent
# Kubernetes' own grammar. Its schema takes any string, such as 4GiB.
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)(|m|k|M|G|T|Ki|Mi|Gi|Ti)")
_UNITS = {"": 1, "m": Fraction(1, 1000)} | {unit: 1000**n for n, unit in enumerate("kMGT", 1)}
_UNITS |= {f"{unit}i": 1024**n for n, unit in enumerate("KMGT", 1)}


def quantity(text):
    match = _QUANTITY.fullmatch(text)
    assert match, f"{text} is no quantity"
    return Fraction(match[1]) * _UNITS[match[2]]


@dataclass
class Manifest:
    deployment: dict
    service: dict

    @staticmethod
    def of(folder):
        """Having checked what the schema cannot."""
        deployment, service, *_ = yaml.safe_load_all((folder / "kubernetes.yaml").read_text())
        found = Manifest(deployment, service)
        requests, limits = found.resources("requests"), found.resources("limits")
        assert all(0 < amount <= limits.get(name, amount) for name, amount in requests.items())
        assert found.shared < requests["memory"]
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", found.service["metadata"]["name"])
        assert found.service["spec"]["selector"] == found.deployment["spec"]["template"]["metadata"]["labels"]
        assert {port["targetPort"] for port in found.service["spec"]["ports"]} == found.ports.keys()
        assert set(map(int, dict(steps(folder))["EXPOSE"].split())) == set(found.ports.values())
        spec, startup = found.deployment["spec"], found.container["startupProbe"]
        assert spec["progressDeadlineSeconds"] > startup["periodSeconds"] * startup["failureThreshold"]
        if "nvidia.com/gpu" in limits:  # or a rollout needs GPUs for one more pod
            assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
        return found

    @property
    def pod(self):
        return self.deployment["spec"]["template"]["spec"]

    @property
    def container(self):
        return self.pod["containers"][0]

    @property
    def ports(self):
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}

    @property
    def shared(self):
        return quantity(self.pod["volumes"][0]["emptyDir"]["sizeLimit"])

    @property
    def secrets(self):
        return {
            each["name"]: each["valueFrom"]["secretKeyRef"] for each in self.container["env"] if "valueFrom" in each
        }

    def admits(self, product, sm, memory_mib):
        """Whether the scheduler may put the pod on a node that GPU Feature Discovery has labelled so."""
        major, minor = divmod(sm, 10)
        found = {"product": product, "compute.major": major, "compute.minor": minor, "memory": memory_mib}
        labels = {f"nvidia.com/gpu.{name}": str(value) for name, value in found.items() if value is not None}
        if not self.pod.get("nodeSelector", {}).items() <= labels.items():
            return False
        if "affinity" not in self.pod:
            return True
        required = self.pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        (term,) = required["nodeSelectorTerms"]
        assert {each["operator"] for each in term["matchExpressions"]} == {"Gt"}
        return all(int(labels.get(each["key"], -1)) > int(each["values"][0]) for each in term["matchExpressions"])

    def resources(self, kind):
        return {name: quantity(amount) for name, amount in self.container["resources"][kind].items()}


def lint(*folders):
    commands = {"Dockerfile": ["hadolint"], "kubernetes.yaml": ["kubernetes-validate", "--strict"]}
    for file, (program, *flags) in commands.items():
        files = [folder / file for folder in folders]
        done = subprocess.run([_BIN / program, *flags, *files], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def steps(folder):
    lines = (folder / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


@dataclass
class Image:
    """A new virtual environment stands for the Python image, and a folder for its root."""

    root: Path
    env: dict
    workdir: Path
    command: list

    @staticmethod
    def build(context, root):
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], check=True)
        ours = ("PYTHON", "VIRTUAL_ENV", "XDG_", "PIPELINE", "MPI", "HF_")  # pip's settings and proxies stay
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        image = Image(root, env | {"PATH": f"{root}/venv/bin:/usr/bin:/bin"}, root, [])
        (root / "tmp").mkdir()
        for instruction, text in steps(context):
            image.step(context, instruction, re.sub(r'(?<=[ ="])/(?=opt|app|tmp)', f"{root}/", f" {text}").strip())
        return image

    def step(self, context, instruction, text):
        match instruction:
            case "ARG":
                assert text == "BASE_IMAGE=python:{}.{}-slim".format(*sys.version_info)
            case "COPY":
                *sources, target = (word for word in shlex.split(text) if not word.startswith("--chown="))
                Path(target).mkdir(parents=True, exist_ok=True)
                ignored = shutil.ignore_patterns(*(context / ".dockerignore").read_text().splitlines())
                for source in sources:
                    if source == ".":
                        shutil.copytree(context, target, ignore=ignored, dirs_exist_ok=True)
                    else:
                        shutil.copy(context / source, target)
            case "RUN":
                done = subprocess.run(text, shell=True, cwd=self.workdir, env=self.env, capture_output=True, text=True)
                assert done.returncode == 0, done.stdout + done.stderr
            case "ENV":
                self.env |= dict(word.split("=", 1) for word in shlex.split(text))
            case "WORKDIR":
                self.workdir = Path(text)
            case "CMD":
                self.command = json.loads(text)
            case _:
                assert instruction in ("FROM", "USER", "EXPOSE")
