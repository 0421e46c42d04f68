"""The commands of "Ship a fine-tune", as they stand in the page, on a tiny LoRA that is really trained."""

import copy
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests import servers, tiny
from tests.conftest import ROOT
from tests.verify.others import running

PAGE = (ROOT / "docs/guides/fine-tune.md").read_text(encoding="utf-8")
COMMANDS = [line for block in re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S) for line in block.splitlines()]
ROWS = [
    {"id": "lost", "prompt": "Ticket: my order is lost", "expected": {"team": "post"}},
    {"id": "twice", "prompt": "Ticket: I paid twice", "expected": {"team": "bills"}},
    {"id": "crack", "prompt": "Ticket: it has a crack", "expected": {"team": "repair"}},
]


def test_the_page_is_short():
    assert len(COMMANDS) == 4
    assert not re.search(r"[;&|]", "".join(COMMANDS))
    assert len(PAGE.split()) < 600


def train_adapter(base, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base.path)
    inputs = []
    labels = []
    for row in ROWS:
        chat = [{"role": "user", "content": row["prompt"]}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        answer = [*tokenizer.encode(json.dumps(row["expected"]), add_special_tokens=False), tiny.EOS]
        inputs.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([-100] * len(prompt) + answer))
    inputs = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
    labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(copy.deepcopy(base.model), settings)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.01)
    for _ in range(40):
        model(input_ids=inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base.path))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice
def test_the_commands_ship_the_adapter_and_the_base_model_fails(cli):
    """Only the port is changed, since another program may have the page's."""
    base = tiny.native(Path("base").absolute(), "llama", hidden_size=128, intermediate_size=128, num_attention_heads=4)
    base.model.to(torch.bfloat16).save_pretrained(base.path)  # as most are published
    base.model.float()
    tiny.save_tokenizer(base.path, chat_template=tiny.TEMPLATE)
    train_adapter(base, Path("my-lora"))
    Path("eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    choose, export, serve, verify = map(shlex.split, COMMANDS)

    def verify_at(url, code):
        words = [url if word == "http://127.0.0.1:8000/v1" else word for word in verify[1:]]
        return json.loads(cli(*words, "--json", code=code).out)

    assert {choose[0], export[0], verify[0]} == {"pipeline"}
    cli(*choose[1:])
    cli(*export[1:])
    assert not [file for file in Path("deployment").rglob("*.json*") if b"paid twice" in file.read_bytes()]
    shutil.rmtree("outputs")  # the export and the labels are enough

    with servers.serving(executable=serve, env=os.environ | {"PIPELINE": servers.program()}) as server:
        assert verify_at(server.where["url"], code=0)["result"]["metrics"]["score.json"] == 1

    with running("vllm", base, max_tokens=16) as forgetful:
        (change,) = verify_at(forgetful.url, code=3)["verification"]["score_changes"]
    assert [row["id"] for row in change["broke"]] == [row["id"] for row in ROWS]
