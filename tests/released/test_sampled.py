"""A run that the first sampler made. Its seed gives other tokens today, which must never look like a fault."""

import json

import pytest

from tests import servers
from tests.released.golden import SAMPLED, only, read, rows, unpack


@pytest.fixture
def sampled(tmp_path):
    golden = unpack(tmp_path / "golden", "3ceb6e6")
    return only(unpack(golden, "3ceb6e6", SAMPLED) / "sampled/runs")


@pytest.mark.long
def test_its_replay_names_the_sampler_and_the_next_replay_is_exact(cli, sampled):
    outcome = cli("replay", sampled, "evaluate=none")
    said = read("outputs/latest/replay.json")
    assert (said["same_tokens"], said["same_sampler"], said["same_model"]) == (False, False, True)
    assert said["differences"]["sampler version"] == {"then": "1", "now": "2"}
    assert "a seed gives other tokens" in " ".join(outcome.out.split())

    again = json.loads(cli("replay", "outputs/latest", "--json").out)
    assert (again["same_tokens"], again["same_sampler"]) == (True, True)


@pytest.mark.long
def test_a_greedy_replay_does_not_blame_the_sampler(cli, sampled):
    said = json.loads(cli("replay", sampled, "evaluate=none", "generation.temperature=0", "--json").out)
    assert (said["same_tokens"], said["same_sampler"]) == (False, True)


@pytest.mark.long
def test_it_resumes_with_its_answers_and_a_note(cli, sampled):
    released = rows(sampled)
    (sampled / "generations.partial.jsonl").write_text(json.dumps(released[0]) + "\n")
    for name in ("generations.jsonl", "result.json"):
        (sampled / name).unlink()
    cli("resume", sampled)
    assert (rows(sampled)[0], len(rows(sampled))) == (released[0], len(released))
    assert any("sampler" in note for note in read(sampled / "result.json")["notes"])
    # The record is still one of the first sampler, or verify and a baseline gate would judge by the kept answer.
    said = json.loads(cli("replay", sampled, "evaluate=none", "--json").out)
    assert (said["same_tokens"], said["same_sampler"]) == (False, False)


@pytest.mark.long
def test_as_a_baseline_it_gates_on_its_figures_and_not_on_its_answers(cli, refusal, sampled):
    gated = [f"recipe={sampled}/config.yaml", "output_dir=outputs", f"evaluate.baseline={sampled}"]
    assert "another sampler" in " ".join(refusal(*gated, "evaluate.tolerances.changed_answers=0").split())
    result = cli(*gated).result
    assert result["status"] == "ok"
    assert "changed_answers" not in result["metrics"]
    assert any("baseline" in check for check in result["checks"])


@pytest.mark.long
def test_its_server_is_not_blamed_for_other_samples(cli, sampled):
    with servers.serving(sampled) as server:
        outcome = cli("verify", sampled, server.where["url"], "output_dir=verified", code=3)
    verification = read(only("verified/runs") / "verification.json")
    findings = {each["check"]: each for each in verification["findings"]}
    assert findings["answers"]["outcome"] == "skipped", outcome.out
    assert {each.get("cause") for each in findings.values()} == {None, "too little evidence"}
