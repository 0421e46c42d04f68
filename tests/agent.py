"""A tiny model that can call tools, and an agent of the OpenAI Agents SDK that has it call one."""

import asyncio
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Literal

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or the SDK uploads a trace of each run

import agents
import openai
from pydantic import BaseModel

from tests import tiny

agents.set_trace_processors([])  # in case it was imported before the variable was set

# Hermes' format, with a switch that begins the answer inside its reasoning.
TEMPLATE = """\
{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}<{{ m.role }}>
{%- if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ "" if loop.first else "\\n" }}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<assistant>{{ "<think>\\n" if enable_thinking }}{% endif %}"""
ROUTES = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}
City = Literal["Paris", "Oslo"]


class Forecast(BaseModel, extra="forbid"):
    """It has few values, so that even a random model comes to the end of one."""

    city: City
    umbrella: bool


def tool_model(llama, folder, positions=2048):
    """A copy with that template, and positions for prompts that are spelt byte by byte."""
    model = replace(llama, path=Path(shutil.copytree(llama.path, folder / "llama")))
    tiny.save_tokenizer(model.path, chat_template=TEMPLATE)
    tiny.edit_json(model.path / "config.json", max_position_embeddings=positions)
    return model


def assert_an_agent_calls_its_tool(url, route="responses", *, stream=False, api_key="none", model="llama"):
    """The model must call the tool, is given its result, and must then answer in the agent's output type."""
    asked = []

    @agents.function_tool(is_enabled=lambda *_: not asked)  # a random model might call it for ever
    def weather(city: City) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"Rain in {city}"

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key=api_key, max_retries=0) as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions="Be brief.",
                model=ROUTES[route](model, client),
                model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
                tools=[weather],
                output_type=Forecast,
            )
            if not stream:
                return await agents.Runner.run(agent, "Will it rain?")
            result = agents.Runner.run_streamed(agent, "Will it rain?")
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    (city,) = asked
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert (result.new_items[1].output, type(result.final_output)) == (f"Rain in {city}", Forecast)
