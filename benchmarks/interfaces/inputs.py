"""Makes the inputs: text, chats, tools, scripts and tiny random models. Each call gives a new one, from one seed."""

import json
import random
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.serving import TEMPLATE, Json, record

VOCAB_SIZE = 2048
MAX_SEQ_LEN = 8192
# The hidden size and the layers, by millions of bytes of float32 weights.
_SHAPES = {1: (64, 1), 100: (512, 5)}
_HEAD_SIZE = 32


class Inputs:
    """A source of inputs, which writes its files under `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = count()
        self._random = random.Random(0)
        # Python's language reference is 60,000 words of prose and code, and every installation has it.
        self._words = " ".join(topics.values()).split()
        self._tokenizer = _train_tokenizer(" ".join(self._words))

    def new_path(self, suffix: str = "") -> Path:
        """Returns a path that nothing has used."""
        return self._folder / f"{next(self._numbers)}{suffix}"

    def text(self, num_words: int) -> str:
        """Returns a passage of this many words."""
        start = self._random.randrange(len(self._words) - num_words)
        return " ".join(self._words[start : start + num_words])

    def texts(self, num_texts: int) -> list[str]:
        """Returns passages of 5 to 30 words."""
        return [self.text(self._random.randint(5, 30)) for _ in range(num_texts)]

    def token_ids(self, num_tokens: int) -> list[int]:
        """Returns the first tokens of a passage."""
        return self._tokenizer.encode(self.text(num_tokens)).ids[:num_tokens]

    def chat(self, num_messages: int) -> list[Json]:
        """Returns a conversation that ends with the user's turn."""
        roles = ["assistant" if index % 2 else "user" for index in range(num_messages)]
        return [{"role": role, "content": self.text(self._random.randint(3, 12))} for role in reversed(roles)]

    def tools(self, num_tools: int) -> list[Json]:
        """Returns functions that each take three arguments."""
        tools = []
        for index in range(num_tools):
            fields = {}
            for kind in ("string", "integer", "boolean"):
                fields[f"{kind}_{self._random.randrange(1000)}"] = {"type": kind, "description": self.text(6)}
            function = {"name": f"tool_{index}", "description": self.text(15), "parameters": record(**fields)}
            tools.append({"type": "function", "function": function})
        return tools

    def prompt_file(self, num_rows: int) -> Path:
        """Returns a JSONL file of prompts, each with an id and a label."""
        path = self.new_path(".jsonl")
        with path.open("w") as file:
            for index, prompt in enumerate(self.texts(num_rows)):
                print(json.dumps({"id": f"row-{index}", "prompt": prompt, "expected": self.text(2)}), file=file)
        return path

    def script(self, num_lines: int) -> Path:
        """Returns a shell script that sets variables, makes folders and logs, and ends in `vllm serve`."""
        lines = []
        for index in range(num_lines - 1):
            choices = (
                f'DIR_{index}="${{ROOT:-/data}}/part-{index}"',
                f"export LIMIT_{index}=$((8 * {index}))",
                f"mkdir -p logs/{index} && echo step {index} >> logs/steps.txt",
                f'if [ -n "$DEBUG_{index}" ]; then echo "step {index}"; fi',
                f"# {self.text(8)}",
            )
            lines.append(self._random.choice(choices))
        path = self.new_path(".sh")
        path.write_text("\n".join([*lines, "vllm serve Qwen/Qwen3-8B -tp 2 --max-model-len 4096\n"]))
        return path

    def model(self, megabytes: int) -> Path:
        """Returns the folder of a Llama with random weights of about this size, and a template that takes tools."""
        hidden_size, num_layers = _SHAPES[megabytes]
        config = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": VOCAB_SIZE,
            "hidden_size": hidden_size,
            "intermediate_size": 5 * hidden_size,
            "num_hidden_layers": num_layers,
            "num_attention_heads": hidden_size // _HEAD_SIZE,
            "max_position_embeddings": MAX_SEQ_LEN,
            "tie_word_embeddings": True,
            "torch_dtype": "float32",
            "eos_token_id": 1,
        }
        tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
        folder = self.new_path()
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        self._tokenizer.save(str(folder / "tokenizer.json"))

        generator = np.random.default_rng(self._random.getrandbits(32))
        shapes = _weight_shapes(config)
        weights = {name: generator.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder


def _train_tokenizer(text: str) -> Tokenizer:
    """Returns a byte-level BPE tokenizer that is trained on the text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def _weight_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of a Llama's tensors, by its published name."""
    hidden = config["hidden_size"]
    intermediate = config["intermediate_size"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{letter}_proj": (hidden, hidden) for letter in "qkvo"},
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes
