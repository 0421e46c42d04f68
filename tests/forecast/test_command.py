"""The command that `parallel=auto` ends with is run on another machine than the one that planned it."""

from pipeline import api


def test_it_keeps_its_backend_on_a_machine_that_would_choose_another(machine):
    machine(tensorrt=None)
    wanted = ["model=llama3_70b", "model.weights=random", "hardware=h100", "evaluate.arrival_rate=20"]
    planned = api.plan([*wanted, "parallel=auto"])
    assert planned.engine.backend == "torch"

    machine("h100", "h100")
    assert api.plan(planned.sizing.command[2:]).engine == planned.engine
