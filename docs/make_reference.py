"""Writes reference/settings.md from the schema. A setting's description is the comment that ends its field's line."""

import inspect
import json
import re
import tokenize
from pathlib import Path

import msgspec

from pipeline.config.keys import DEFAULTS, KEYS, describe_type
from pipeline.config.schema import Settings

PAGE = Path(__file__).parent / "reference" / "settings.md"

HEAD = """\
<!-- Written by `make docs` from the comments in pipeline/config/schema.py. Edit those, not this page. -->

# Settings

Set any key on the command line, as in `pipeline generation.num_beams=2`, or in a preset or a recipe.
[Configuration](configuration.md) explains how those combine. A key has its default when no preset gives it a value, and
`pipeline --cfg job` prints the values in force. A ceiling of 2³¹ - 1, which most counts have, is not shown.
"""

# The page that explains each section. Keys outside any section come last.
GUIDES = {
    "model": "[Models](models.md)",
    "parallel": "[Layout](configuration.md#layout)",
    "dtype": "[Dtype](configuration.md#dtype) and [Quantization](quantization.md)",
    "limits": "[Limits](configuration.md#limits)",
    "speculate": "[Speculative decoding](generation.md#speculative-decoding)",
    "backend": "[Backends](backends.md), [vLLM](vllm.md) and [TensorRT-LLM](tensorrt-llm.md)",
    "hardware": "[Hardware](backends.md#hardware)",
    "launch": "[Launching](launching.md)",
    "evaluate": "[Evaluation](evaluation.md)",
    "serve": "[The server](server.md), [Triton](triton.md) and [Exports](exports.md)",
    "prompts": "[Prompts](prompts.md)",
    "generation": "[Generation](generation.md)",
    "select": "[Choosing the winner](sweeps.md#choosing-the-winner)",
    "track": "[MLflow](records.md#mlflow)",
    "": "[Generation](generation.md), [Records](records.md) and "
    "[An existing engine](configuration.md#an-existing-engine)",
}


def descriptions(section: type[msgspec.Struct] = Settings, prefix: str = "") -> dict[str, str]:
    """Returns each setting's description by dotted key. Raises ValueError if a setting has none."""
    tokens = tokenize.generate_tokens(iter(inspect.getsourcelines(section)[0]).__next__)
    comments = {
        field[1]: token.string.removeprefix("#").strip()
        for token in tokens
        if token.type == tokenize.COMMENT and (field := re.match(r" {4}(\w+): ", token.line))
    }
    found = {}
    for field in msgspec.structs.fields(section):
        key = prefix + field.name
        if isinstance(field.default, msgspec.Struct):
            found |= descriptions(field.type, f"{key}.")
        elif comments.get(field.name):
            found[key] = comments[field.name]
        else:
            raise ValueError(f"{key} has no description. End its line in {section.__name__} with a comment.")
    return found


def page() -> str:
    """Returns the whole page, with a table for each section."""
    sections: dict[str, list[str]] = {}
    for key, description in descriptions().items():
        default = DEFAULTS[key] if isinstance(DEFAULTS[key], str) else json.dumps(DEFAULTS[key])
        takes = describe_type(msgspec.inspect.type_info(KEYS[key])).replace(f" up to {2**31 - 1:,}", " up")
        cells = [f"`{key}`", description, takes, f"`{default}`"]
        row = " | ".join(cell.replace("|", r"\|") for cell in cells)
        sections.setdefault(key.rpartition(".")[0], []).append(f"| {row} |\n")
    return HEAD + "".join(
        f"\n## {name or 'Names and folders'}\n\nSee {GUIDES[name]}.\n\n"
        f"| Key | Meaning | Takes | Default |\n|---|---|---|---|\n{''.join(rows)}"
        for name, rows in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
