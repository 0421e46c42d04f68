"""How `backend.command` finds vLLM, what is asked of it, and which device and backend follow."""

import json
import os
import shlex
from pathlib import Path

import pytest

import pipeline
from pipeline.backends.vllm import installation
from pipeline.backends.vllm.program import interpreter_of
from tests import tiny_others
from tests.problems import find_problem, only_problem, problems_of
from tests.vllm import install_standin

pytestmark = pytest.mark.long

ABSENT = "backend.command=/no/such/vllm"


def plan_with(model, command, *overrides):
    return pipeline.plan([model.override, "backend=vllm", f"backend.command={json.dumps(command)}", *overrides])


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def gpu_build(tmp_path_factory):
    return install_standin(tmp_path_factory.mktemp("gpu-build"), "0.33.0")


@pytest.fixture(scope="module")
def starcoder(tmp_path_factory):
    return tiny_others.starcoder2(tmp_path_factory.mktemp("starcoder2"))


def test_a_cpu_build_computes_on_the_cpu_in_float32(llama, standin_vllm):
    plan = plan_with(llama, standin_vllm)
    assert (plan.device.is_gpu, plan.engine.checkpoint.dtype) == (False, "float32")
    assert plan.engine.versions == {"vllm": "0.32.0"}


def test_each_way_to_name_the_program(llama, tmp_path, monkeypatch):
    program = install_standin(tmp_path / "work" / "my env", "0.31.0+cpu")
    python = str(Path(program).with_name("python"))
    write_program(Path(program), f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n")  # as pip writes it
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(program).parent), prepend=os.pathsep)
    recorded_by_command = {
        "my env/bin/vllm": program,
        "~/work/my env/bin/vllm": program,
        "vllm": "vllm",
        "'./my env/bin/python' -m vllm.cli": shlex.join([python, "-m", "vllm.cli"]),
    }
    for command, recorded in recorded_by_command.items():
        plan = plan_with(llama, command)
        assert (plan.settings["backend.command"], plan.engine.versions["vllm"]) == (recorded, "0.31.0")


def test_a_wrapper_is_asked_only_for_its_version(llama, standin_vllm, tmp_path):
    wrapper = write_program(tmp_path / "wrapper", f'#!/bin/sh\nexec {standin_vllm} "$@"\n')
    assert interpreter_of([wrapper]) is None
    assert installation.find_installation(wrapper) == installation.Installation("0.32.0+cpu")
    assert plan_with(llama, wrapper).engine.versions == {"vllm": "0.32.0"}


def test_the_answer_is_remembered_until_a_package_is_installed(tmp_path, monkeypatch):
    program = install_standin(tmp_path / "env")
    first = installation.find_installation(program)
    installation._ask_once.cache_clear()  # as for the next command
    with monkeypatch.context() as patch:
        patch.setattr(installation, "ChildProcess", None)
        assert installation.find_installation(program) == first

    (metadata,) = (tmp_path / "env").glob("lib/*/site-packages/vllm-*/METADATA")
    metadata.write_text("Name: vllm\nVersion: 0.40.0\n")
    metadata.parent.rename(metadata.parent.with_name("vllm-0.40.0.dist-info"))
    assert installation.find_installation(program).version == "0.40.0"


def test_a_missing_program_blocks_only_a_run(llama):
    only_problem(problems_of(plan_with, llama, "/no/such/vllm"), key="backend.command")
    plan = plan_with(llama, "/no/such/vllm", "hardware=h100")
    assert plan.engine.versions == {"vllm": installation.stored_release().version}
    assert any("pip install vllm" in str(obstacle) for obstacle in plan.obstacles)


def test_a_broken_installation_is_refused_with_its_error(llama, tmp_path):
    program = install_standin(tmp_path / "env")
    next((tmp_path / "env").glob("lib/*/site-packages/vllm")).unlink()
    problem = only_problem(problems_of(plan_with, llama, program), key="backend.command")
    assert "No module named 'vllm'" in problem.cause


def test_a_gpu_build_needs_a_gpu(llama, gpu_build):
    only_problem(problems_of(plan_with, llama, gpu_build), key="backend", value="vllm")
    only_problem(problems_of(plan_with, llama, gpu_build, "hardware=cpu"), key="backend.command")


def test_the_build_decides_the_device_on_a_machine_with_a_gpu(llama, standin_vllm, gpu_build, machine):
    machine("l4")
    assert plan_with(llama, gpu_build).device.sm == 89
    on_cpu = plan_with(llama, standin_vllm)
    assert not on_cpu.device.is_gpu
    assert any("CPU build" in note for note in on_cpu.notes)


def test_auto_takes_vllm_only_for_what_our_decoder_lacks(llama, starcoder, standin_vllm):
    command = f"backend.command={standin_vllm}"
    for hardware in ("auto", "h100"):
        plan = pipeline.plan([starcoder.override, command, f"hardware={hardware}"])
        assert plan.engine.backend == "vllm"
        assert any("backend=vllm" in note and "Starcoder2ForCausalLM" in note for note in plan.notes)
    assert pipeline.plan([llama.override, command]).engine.backend == "numba"
    only_problem(problems_of(pipeline.plan, [starcoder.override, ABSENT]), key="backend.command")
    find_problem(problems_of(pipeline.plan, [starcoder.override, "backend=numba"]), fixes=[{"backend": "vllm"}])


def test_a_sweep_over_backends_takes_the_command(cli, llama, standin_vllm):
    cli("plan", "-m", llama.override, "backend=numba,onnxruntime,vllm", f"backend.command={standin_vllm}")


def test_doctor_reports_the_vllm_on_path(cli, standin_vllm, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(standin_vllm).parent), prepend=os.pathsep)
    report = json.loads(cli("doctor", "--json").out)
    assert (report["versions"]["vllm"], report["lacking"]["vllm"]) == ("0.32.0+cpu", [])
