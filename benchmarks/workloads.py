"""Speculation and prefix reuse on real work, beside the peers' own, each with and without.

The engines take turns at each prompt, so that a noisy machine slows them all alike. Ratios are medians of rounds.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

import numpy as np
from engines import BATCH, HERE, LARGE, SETTLE_S, SMALL, Remote, argument_parser, published
from transformers import AutoTokenizer

PROMPTS = json.loads((HERE / "workloads.json").read_text())
OPEN, EDITING = "open questions", "editing and extraction"
MOST, HISTORY, REPLY = 96, 1000, 40  # the tokens in an answer, in a chat's history, and in each of its replies
# The configurations to compare, by model and engine. Each is a `HOW` of engines.py.
SPECULATING = {
    SMALL: {
        "pipeline": ["speculate=off", "speculate=ngram", "speculate=self"],
        "llama.cpp": ["f16", "f16 ngram", "f16 ngram draft"],
        "transformers": ["float32", "float32 ngram"],
    },
    LARGE: {
        "pipeline": ["speculate=off", "speculate=ngram", f"speculate=draft speculate.model={SMALL}"],
        "llama.cpp": ["f16", "f16 ngram", "f16 ngram draft"],
        "transformers": ["float32", "float32 ngram", "float32 draft"],
    },
}
# Each engine's configuration without prefix caching, and then with it.
CACHING = {
    "pipeline": ["prefix_reuse=false", "prefix_reuse=true"],
    "llama.cpp": ["f16", "f16 cache"],
    "onnxruntime-genai": ["float32", "float32 cache"],
    "transformers": ["float32", "float32 cache"],
}


class Workloads:
    """Runs the parts of the benchmark. `python` is the peers' interpreter, and `folder` keeps the built engines."""

    def __init__(self, python, folder, rounds, backend):
        self.python = python
        self.folder = folder
        self.rounds = rounds
        self.backend = backend
        self.tokenizer = AutoTokenizer.from_pretrained(published(SMALL))  # both models have this tokenizer
        self.text = self.tokenizer.encode((HERE / "text.txt").read_text())

    def encoded(self, *turns):
        """Returns the token ids of a chat with these turns, which alternate between the user and the assistant."""
        chat = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    def start(self, model, ways, processes):
        """Starts an engine for each configuration in `ways`, and returns their Remotes by (engine, configuration)."""
        engines = {}
        for name, hows in ways.items():
            for how in hows:
                if name == "pipeline":
                    ours = f"backend={self.backend} {how}"
                    engines[name, how] = Remote(sys.executable, name, model, ours, self.folder, processes)
                else:
                    engines[name, how] = Remote(self.python, name, model, how, self.folder, processes)
        return engines

    def decoding(self, engines, prompts, *more):
        """Returns each engine's tokens a second after the first token, as a list with one rate for each round.

        `more` are further arguments of `answer`. Asserts that all of our configurations give the same tokens.
        """
        rates = defaultdict(list)
        for turn in range(self.rounds):
            totals = defaultdict(lambda: np.zeros(2))
            for prompt in map(self.encoded, prompts):
                ours = set()
                for key in sorted(engines, reverse=turn % 2):
                    if key[0] == "transformers" and turn:  # the slow peer runs only once
                        continue
                    tokens, seconds = engines[key].decode_answer(prompt, MOST, *more)
                    totals[key] += len(tokens) - 1, seconds
                    ours |= {tuple(tokens)} if key[0] == "pipeline" else set()
                assert len(ours) == 1, "speculation changed an answer"
            for key, (tokens, seconds) in totals.items():
                rates[key].append(tokens / seconds)
        return rates

    def speculation(self, model):
        """Prints a table of decode rates, with and without speculation, for each kind of prompt."""
        with ExitStack() as processes:
            engines = self.start(model, SPECULATING[model], processes)
            for engine in engines.values():
                engine.call("answer", self.encoded("Say hello."), 16)
            rates = {work: self.decoding(engines, PROMPTS[work]) for work in (OPEN, EDITING)}
        for work, seen in rates.items():
            fastest = max((key for key in seen if key[0] != "pipeline"), key=lambda key: median(seen[key]))
            table(f"{model}, {work}: tokens/s", seen, dict.fromkeys([("llama.cpp", "f16"), fastest]))

    def unguessable(self):
        """Prints what speculation costs where it cannot help.

        The first table has drafts with random weights, on sampled text, which seldom repeats. The second has a full
        batch.
        """
        ways = ["speculate=off", "speculate=ngram"]
        for mode, limits in (("self", []), ("draft", ["limits.max_batch_size=1"])):
            words = [f"model={SMALL}", "model.weights=random", "dtype=int4", *limits, f"output_dir={self.folder}/ours"]
            command = [sys.executable, "-m", "pipeline", "build", f"backend={self.backend}", "--json", *words]
            built = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            ways.append(f"speculate={mode} speculate.engine={built['stages']['build']['path']}")
        with ExitStack() as processes:
            engines = self.start(SMALL, {"pipeline": ways}, processes)
            table("Guesses that are wrong: tokens/s", self.decoding(engines, PROMPTS[OPEN], 1.2))
        with ExitStack() as processes:
            engines = self.start(SMALL, {"pipeline": SPECULATING[SMALL]["pipeline"]}, processes)
            prompts, rates = [self.text[start : start + 32] for start in range(0, 32 * BATCH, 32)], defaultdict(list)
            for turn in range(2 * self.rounds):
                for key in sorted(engines, reverse=turn % 2):
                    rates[key].append(BATCH * 64 / engines[key].seconds("generate", prompts, 64))
            table(f"A batch of {BATCH}: tokens/s", rates)

    def chat(self):
        """Prints the time to the first token of a chat's fifth turn, with and without prefix caching.

        Each of the four turns before it hands over a part of a text.
        """
        *questions, last = PROMPTS["chat"]
        overhead = len(self.encoded(*(turn for question in questions for turn in (question, ""))))
        part, waits, lengths = (HISTORY - overhead) // len(questions) - REPLY, defaultdict(list), []
        with ExitStack() as processes:
            engines = self.start(SMALL, CACHING, processes)
            for turn in range(self.rounds):
                for key, engine in engines.items():
                    turns = []
                    for index, question in enumerate(questions):
                        passage = self.tokenizer.decode(self.text[turn + index * part :][:part])  # new in each round
                        turns.append(f"{question}\n\n{passage}")
                        # An engine without a cache has nothing to remember, and is spared the earlier turns.
                        replying = engine if key[1] == CACHING[key[0]][1] else engines["pipeline", "prefix_reuse=true"]
                        reply = replying.call("answer", self.encoded(*turns), REPLY)[1]
                        turns.append(self.tokenizer.decode(reply, skip_special_tokens=True))
                    time.sleep(SETTLE_S)
                    lengths.append(len(self.encoded(*turns)))
                    waits[key].append(1000 * engine.seconds("answer", self.encoded(*turns, last), 1))
        table(f"A chat's fifth turn, after about {median(lengths):.0f} tokens: ms to the first", waits, inverse=True)


def table(title, seen, peers=(), *, inverse=False):
    """Prints each configuration's median figure, and its gain over the same engine's plain one and over `peers`.

    `seen` has each round's figure by (engine, configuration). With `inverse`, a lower figure is better.
    """

    def gain(key, other):
        """Returns the median gain of `key` over `other` as text, with its range if there are several rounds."""
        ratios = sorted(
            (ours / theirs) ** (1 - 2 * inverse) for ours, theirs in zip(seen[key], seen[other], strict=False)
        )
        if len(ratios) == 1:
            return f"{ratios[0]:.2f}"
        return f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"

    plain = {}
    for key in sorted(seen, key=lambda key: (key[1] not in ("speculate=off", "prefix_reuse=false"), len(key[1]))):
        plain.setdefault(key[0], key)
    print(f"\n{title}\n\n| Engine | Figure | Over its plain way |" + "".join(f" Over {' '.join(p)} |" for p in peers))
    print("|---|--:|--:|" + "--:|" * len(peers))
    for key in sorted(seen):
        cells = [f"{key[0]} {key[1].partition(' speculate.')[0]}", f"{median(seen[key]):.0f}"]
        cells += [gain(key, other) * (other != key) for other in (plain[key[0]], *peers)]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parts = {
        "135M": lambda bench: bench.speculation(SMALL),
        "360M": lambda bench: bench.speculation(LARGE),
        "unguessable": Workloads.unguessable,
        "chat": Workloads.chat,
    }
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    flags = parser.parse_args()
    (folder := flags.folder.absolute()).mkdir(parents=True, exist_ok=True)
    for name in flags.only or parts:
        parts[name](Workloads(flags.python, folder, flags.rounds, flags.backend))


if __name__ == "__main__":
    main()
