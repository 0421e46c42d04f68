"""Records to compare, made by copying one real run."""

import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import pipeline
from tests import tiny


@pytest.fixture(scope="module")
def real(llama, tmp_path_factory):
    asked = [llama.override, "evaluate=speed", "generation.max_new_tokens=4", "prompts.text=Hello"]
    return pipeline.run([*asked, f"output_dir={tmp_path_factory.mktemp('real')}"])


@pytest.fixture
def record(real, llama):
    """Makes a copy of a real record that has these figures, and perhaps another answer or other settings."""
    tokenizer = Tokenizer.from_file(str(llama.path / "tokenizer.json"))

    def make(name, *, text=None, prompt="Hello", settings=None, status="ok", error=None, **metrics):
        folder = Path(shutil.copytree(real.path, name))
        tiny.edit_json(folder / "result.json", status=status, error=error, metrics=metrics)
        tiny.edit_json(folder / "request.json", settings=real.plan.settings | (settings or {}))
        if text is not None:
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            tiny.edit_json(folder / "generations.jsonl", text=text, token_ids=ids, prompt=prompt)
        return folder

    return make
