"""Usage: URL AGENT... Runs smolagents' agents with their default settings, and prints what each did as JSON."""

import json
import sys
from functools import partial

import smolagents

AGENTS = {
    "tools": smolagents.ToolCallingAgent,
    "code": smolagents.CodeAgent,
    "structured_code": partial(smolagents.CodeAgent, use_structured_outputs_internally=True),
}


@smolagents.tool
def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Where.
    """
    return f"Rain in {city}"


url, *names = sys.argv[1:]
model = smolagents.OpenAIModel("llama", api_base=url, api_key="none")
done = {}
for name in names:
    agent = AGENTS[name](tools=[weather], model=model, verbosity_level=smolagents.LogLevel.OFF)
    answer = agent.run("Will it rain in Oslo?")
    steps = [step for step in agent.memory.steps if isinstance(step, smolagents.ActionStep)]
    errors = [str(step.error) for step in steps if step.error]
    done[name] = {"answer": answer, "observations": [step.observations for step in steps], "errors": errors}
print(json.dumps(done))
