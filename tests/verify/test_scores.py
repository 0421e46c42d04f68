"""`pipeline verify` on a run's labels. tests/docs/test_fine_tune.py has our own server."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import pipeline
from pipeline.client import CompletionResponse
from pipeline.verify.scores import without_reasoning
from tests import servers
from tests.problems import only_problem
from tests.verify.others import running
from tests.verify.test_verify import verified

SCORER = (
    "open('ran', 'w').close()\ndef mine(answer, expected, row):\n    return row['weight'] * ('???' not in answer)\n"
)
ROWS = [{"id": f"r{n}", "prompt": f"Question {n}", "expected": "x", "weight": n + 1} for n in range(3)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("message", "answer"),
    [
        ({"content": "4", "reasoning": "3?"}, "4"),
        ({"content": "<think>3?</think>\n4"}, "4"),
        ({"content": "3?</think>4"}, "4"),
        ({"content": "<think>4"}, ""),
        ({"content": "[THINK]3?[/THINK]4"}, "4"),
        ({"content": "4<|end|>"}, "4<|end|>"),
    ],
)
def test_reasoning_is_not_scored(message, answer):
    response = msgspec.convert({"choices": [{"message": message}]}, CompletionResponse)
    assert without_reasoning(response, None) == answer


@pytest.mark.long
def test_a_run_and_its_export_score_the_endpoint(cli, refused, llama, tmp_path):
    model = servers.chatty(llama, tmp_path)
    write_rows("rows.jsonl", ROWS)
    Path("mine.py").write_text(SCORER)
    quick = ["evaluate.parity=false", "evaluate.speed=false", "generation.max_new_tokens=3", "limits.max_seq_len=128"]
    run = pipeline.run([model.override, *quick, "prompts.file=rows.jsonl", "evaluate.scorers=exact,mine.py:mine"]).path
    cli("export", run, "serve.export_dir=deployment")
    assert str(tmp_path) not in Path("deployment/results/plan.json").read_text()
    copied = shutil.copytree(run, "copied")
    write_rows("reversed.jsonl", reversed(ROWS))
    labels = "prompts.file=reversed.jsonl"
    scorer = "evaluate.scorers=mine.py:mine"

    with running("vllm", model, max_model_len=128) as other:
        outcomes, _, said = verified(cli, run, other.url)
        assert outcomes["score.mine"] == outcomes["score.exact"] == "ok"
        assert said["result"]["metrics"]["score.mine"] == 2
        assert sum("Question 2" in json.dumps(body) and "temperature" in body for body in other.bodies) == 1

        Path("ran").unlink()
        for words in ([copied], ["deployment", labels], ["deployment"]):
            outcomes, _, _ = verified(cli, words[0], other.url, *words[1:])
            assert outcomes["scores"] == "skipped"
            assert ("score.exact" in outcomes) == (words != ["deployment"])
        assert not Path("ran").exists()

        other.appended = "???"  # the tokens are the run's, so only the scores can find this
        _, causes, said = verified(cli, "deployment", other.url, labels, scorer, code=3)
        assert "lower scores" in causes
        (change,) = said["verification"]["score_changes"]
        assert [(row["id"], row["before"]) for row in change["broke"]] == [("r2", 3), ("r1", 2), ("r0", 1)]
        outcomes, _, _ = verified(cli, run, other.url, "evaluate.tolerances.score.mine=1")
        assert outcomes["score.mine"] == "ok"

        for change in ({"expected": "y"}, {"weight": 9}):
            write_rows("other.jsonl", [ROWS[0] | change, *ROWS[1:]])
            problems = refused("verify", "deployment", other.url, scorer, "prompts.file=other.jsonl")
            only_problem(problems, key="prompts.file")
        only_problem(refused("verify", run, other.url, "evaluate.scorers=json"), key="evaluate.scorers")
        only_problem(refused("verify", run, other.url, "evaluate.tolerances.kl=1"), key="evaluate.tolerances.kl")
        Path("mine.py").write_text(SCORER + "# edited")
        only_problem(refused("verify", run, other.url), fixes=[{"evaluate.scorers": ["exact"]}])
