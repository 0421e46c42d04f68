"""A sweep's winner, and the parts of an export that operations take."""

import json
from pathlib import Path

import pytest
import yaml

from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied and saved embeddings


def exported(cli, *words, to="made"):
    return Path(to).absolute(), json.loads(cli("export", *words, f"serve.export_dir={to}", "--json").out)["export"]


def pinned(folder):
    return dict(line.split("==") for line in (folder / "requirements.txt").read_text().splitlines())


def test_a_sweep_gives_its_best_point_or_the_reason_that_it_has_none(cli, refusal, llama):
    smallest = ["select.objective=engine_size_mib", "select.max.engine_size_mib=100"]
    cli("-m", "build", llama.override, "dtype=float32,int8", *smallest)
    sweep = Path("outputs/latest").resolve()
    keys = [json.loads((sweep / n / "result.json").read_text())["stages"]["build"]["key"] for n in ("001", "002")]
    said = cli("export", sweep, "--json")
    export = json.loads(said.out)["export"]
    assert (export["engine_key"], export["run"]) == (keys[1], f"{sweep.name}/002")
    assert f"best point of the sweep {sweep.name} is #2 dtype=int8. It has the lowest engine_size_mib" in said.err
    assert exported(cli, sweep, "select.prefer=highest")[1]["engine_key"] == keys[0]

    assert "None qualifies (#1: engine_size_mib is " in refusal("serve", sweep, "select.max.engine_size_mib=0.01")
    assert "chooses among the points of a sweep" in refusal("export", sweep / "001", "select.prefer=highest")
    tiny.edit_json(sweep / "sweep.json", select={})
    assert "None of its points measured speed" in refusal("export", sweep)
    (sweep / "002/result.json").unlink()
    assert "It has not finished" in refusal("serve", sweep)


def test_only_a_length_that_export_was_given_caps_the_answers(cli, llama):
    cli("build", llama.override, "generation.max_new_tokens=5", "limits.max_seq_len=48")
    for more, kept in (([], None), (["generation.max_new_tokens=9"], 9)):
        folder, _ = exported(cli, "outputs/latest", *more, to=f"made{kept}")
        assert yaml.safe_load((folder / "serve.yaml").read_text())["generation"].get("max_new_tokens") == kept
