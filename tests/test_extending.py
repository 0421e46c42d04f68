"""What the layout promises to whoever extends the package. Each test changes a copy of it, and runs the command."""

import ast
import json
import os
import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from pipeline.config.schema import BACKEND_NAMES
from tests.conftest import ROOT, command

TOY_BACKEND = '''
"""Counts: each token is followed by the next in the vocabulary."""

import numpy as np
from msgspec.structs import replace

from pipeline.backends.base import Backend, Builder, ExecutorRunner
from pipeline.spec.plan import Memory


class Counter:
    chunk, samples = 16, False

    def __init__(self, folder):
        self.size = int((folder / "size").read_text())

    def forward(self, step):
        following = (np.array(step.tokens)[:, -step.num_logits :] + 1) % self.size
        best = np.stack([np.ones_like(following), following], axis=-1)
        return (best if step.greedy else np.eye(self.size)[following]).astype(np.float32)

    def device_memory(self):
        return None


class ToyBuilder(Builder):
    def build(self, engine, context):
        (context.folder / "size").write_text(str(engine.model.vocab_size))


class ToyRunner(ExecutorRunner):
    def open_executor(self, loading):
        return Counter(loading.folder)


class Toy(Backend):
    builder = ToyBuilder()
    runner = ToyRunner()
    device_types = ("cpu",)

    def describe(self, engine, settings, device):
        return replace(engine, versions=self.builder.versions)

    def estimate_memory(self, engine, shard, device):
        return Memory(1, 1, 1)

    def check_engine(self, config, engine, device, findings, engine_dir):
        if engine.parallel.tp > 1:
            findings.add(config.problem("parallel.tp", "is more than a toy takes", {"parallel.tp": 1}))


BACKEND = Toy()
'''
TOY_METRIC = """
from pipeline.evaluation.check import Check
from pipeline.evaluation.metrics import Metric


class Wordiness(Check):
    name = "wordiness"
    metrics = (Metric("answer_length", "tokens", "lower", heading="length", tolerance=0.1),)

    def plan(self, planning, evaluation):
        return self.add_to_plan(evaluation, {})

    def measure(self, run):
        run.metrics["answer_length"] = max(len(row.token_ids) for row in run.folder.generations())


CHECK = Wordiness()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of a copy, which `command` then runs."""
    for name in ("pipeline", "conf", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / "copy" / name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "copy"), prepend=os.pathsep)
    return tmp_path / "copy/pipeline"


def test_a_backend_is_one_new_folder(package, llama):
    (package / "backends/toy").mkdir()
    (package / "backends/toy/__init__.py").write_text(TOY_BACKEND)
    words = (llama.override, "backend=toy", "generation.max_new_tokens=3", "generation.ignore_eos=true")
    done = command(*words, "evaluate=speed", "evaluate.repeats=1")
    assert done.statuses == ["done"] * 4
    assert len(done.rows) == 3
    for row in done.rows:
        assert row["token_ids"] == [row["prompt_token_ids"][-1] + step for step in (1, 2, 3)]
    refusal = command("plan", *words, "parallel=tp2", code=2).err
    assert all(fact in refusal for fact in ("more than a toy takes", "parallel.tp=1"))
    assert json.loads(command("doctor", "--json").out)["lacking"]["toy"] == []


def test_a_metric_is_one_new_module(package, llama):
    (package / "evaluation/checks/wordiness.py").write_text(TOY_METRIC)
    words = (llama.override, "evaluate=none", "generation.ignore_eos=true")
    swept = command("-m", *words, "generation.max_new_tokens=5,2", "select.objective=answer_length")
    assert re.search(r"lowest answer_length\D+2\.00", swept.out)
    assert "| length tokens |" in Path("outputs/latest/summary.md").read_text()
    baseline = f"evaluate.baseline={Path('outputs/latest/002').resolve()}"
    gated = command(*words, "generation.max_new_tokens=3", baseline, code=3)
    assert re.search(r"Wordiness\n +length +3 tokens", gated.out)
    (verdict,) = gated.result["checks"]
    assert (verdict["metric"], verdict["relation"], verdict["bound"]) == ("answer_length", "<=", pytest.approx(2.2))


def test_a_new_field_orphans_no_cache_and_no_baseline(package, cli, llama):
    words = (llama.override, "generation.max_new_tokens=2", "evaluate.repeats=1", "evaluate.tolerance=1000")
    before = cli(*words, "dtype=int8", "evaluate.min_top1_agreement=0").result
    last_fields = {
        "model.py": ["    attention_scales: tuple[float, ...] = ()", "    scaling: RopeScaling | None = None"],
        "artifacts.py": ["    max_scored_len: int | None = None", '    method: Literal["search", "round"]'],
        "work.py": ["    ignore_eos: bool = False"],
    }
    for name, lines in last_fields.items():
        source = (file := package / "spec" / name).read_text()
        for line in lines:
            source, found = re.subn(f"^{re.escape(line)}.*$", r"\g<0>\n    later: int = 0", source, flags=re.M)
            assert found == 1, line
        file.write_text(source)
    words += ("dtype=int8", "evaluate.min_top1_agreement=0")
    after = command(*words, f"evaluate.baseline={before['run_dir']}")
    assert after.statuses[:2] == ["cached", "cached"]
    assert "running transformers" not in after.out
    assert "kl" in [check["metric"] for check in after.result["checks"] if "baseline" in check]
    assert "model config" not in command("report", before["run_dir"], after.result["run_dir"]).out

    llama_family = package / "models/families/llama.py"
    llama_family.write_text(llama_family.read_text().replace("mlp_bias=fields", "later=1, mlp_bias=fields"))
    stages = json.loads(command("plan", "--json", *words).out)["stages"]
    assert all("model.later (none → 1)" in stages[name]["reason"] for name in ("convert", "build"))


def sources():
    return {file: ast.parse(file.read_text()) for file in (ROOT / "pipeline").rglob("*.py")}


def test_nothing_outside_a_backend_tests_its_name():
    def names(node):
        found = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} & set(BACKEND_NAMES)
        if "torch" in found and not re.search(r"backend|name\b", ast.unparse(node), re.IGNORECASE):
            found.remove("torch")  # the library
        return found

    testing = [
        f"{file}:{node.lineno}"
        for file, tree in sources().items()
        if "backends" not in file.relative_to(ROOT).parts[:-2]
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.Call | ast.MatchValue) and names(node)
    ]
    assert testing == []


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
    declared = {plain(requirement) for requirement in [*project["dependencies"], *extras]}
    imported = {
        name.partition(".")[0]
        for tree in sources().values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level)  # ours, if relative
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names])
    }
    # The last two come with the programs that load those modules.
    imported -= {*sys.stdlib_module_names, "pipeline", "tensorrt_llm", "triton_python_backend_utils"}
    providers = packages_distributions()
    assert [name for name in imported if not declared & set(map(plain, providers.get(name, [name])))] == []


def plain(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")
