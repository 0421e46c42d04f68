"""This project beside llama.cpp, through both servers on the same cores, with each ratio beside its target.

The engines take turns, so that a noisy machine slows them all alike. Trust the ratios, which are medians of rounds.
For each row, llama.cpp's settings are tried first, and the fastest is the one compared.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from engines import (
    BATCH,
    HERE,
    LARGE,
    LONG_SEQ_LEN,
    SETTLE_S,
    SMALL,
    THREADS,
    Remote,
    argument_parser,
    published,
    random_1b,
)
from tokenizers import Tokenizer

import pipeline
from pipeline.system.host import cpu_model_name

MODELS = {"135m": "SmolLM2-135M", "360m": "SmolLM2-360M", "1b": "1B shape, random weights"}
INPUT = 128
OUTPUT = 64
LONG_INPUT = 4000
MIXED_PROMPTS = 64
IDLE_S = 3
FLOAT16 = ("bf16", "f16")  # llama.cpp's 16-bit types
OTHER_ENGINES = {
    "pipeline": [
        "dtype=float32",
        "dtype=float32 parallel=tp2",
        "dtype=int8",
        "dtype=int4 dtype.method=round",
        "dtype=int4",
    ],
    "transformers": ["float32"],
    "CTranslate2": ["float32", "int8"],
    "onnxruntime-genai": ["float32", "int8", "int4"],
}
PLAIN_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("{SMALL}")
model = AutoModelForCausalLM.from_pretrained("{SMALL}", dtype="float32")
ids = tokenizer("Once upon a time", return_tensors="pt")
print(tokenizer.decode(model.generate(**ids, max_new_tokens=32, min_new_tokens=32, do_sample=False)[0]))
"""


@dataclass(frozen=True)
class Row:
    """A line of the table. It is measured on the models that have a target, which is a floor unless `at_most`."""

    title: str
    unit: str
    targets: dict[str, float]
    at_most: bool = False


def targets(*figures):
    """Returns the figures by model, from the smallest model up."""
    return dict(zip(MODELS, figures, strict=False))


ROWS = {
    "decode": Row("Decode, default settings, over the faster of f16 and bf16", "tokens/s", targets(1.6, 1.35, 1.2)),
    "int8": Row("Decode, int8 over q8_0", "tokens/s", targets(2.0, 1.65, 1.3)),
    "kl-int8": Row("KL, int8 over q8_0", "nats", targets(1.2, 1.2, 1.2), at_most=True),
    "int4": Row("Decode, int4 over q4_0", "tokens/s", targets(2.0, 1.6, 1.3)),
    "kl-int4": Row("KL, int4 over q4_0", "nats", targets(1.0, 1.0, 1.0), at_most=True),
    "open": Row("Open questions, `speculate=self`, over the best 16-bit mode", "tokens/s", targets(2.0, 2.0)),
    "batch": Row("Decode throughput at batch 8", "tokens/s", targets(2.0, 2.0)),
    "mixed": Row("Throughput on 64 prompts of mixed lengths", "tokens/s", targets(2.0, 2.0)),
    "ttft": Row("Time to the first token, 16 bits", "ms", targets(1.0, 1.0), at_most=True),
    "ttft-int8": Row("Time to the first token, int8 over q8_0", "ms", targets(0.5, 0.5), at_most=True),
    "long": Row("Decode after 4,000 tokens of context", "tokens/s", targets(1.3, 1.2)),
    "run": Row("Time of a cached `pipeline run`, over a transformers script", "s", targets(0.3), at_most=True),
    "build": Row("Time of `pipeline build`, over `backend=onnxruntime`", "s", targets(1.0), at_most=True),
    "busy": Row("Decode with a busy process on each core, over quiet", "tokens/s", targets(1 / 3)),
    "idle": Row("An idle server's CPU time, over the time that passes", "s", targets(0.01), at_most=True),
}


@dataclass
class Comparison:
    """Each round's figure for us and for `baseline`. `trials` has one for each llama.cpp setting that was tried."""

    baseline: str
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    trials: dict[str, float] = field(default_factory=dict)

    @property
    def ratios(self):
        return np.divide(self.ours, self.theirs).tolist()


def take_turns(baseline, ours, theirs, rounds):
    """Returns a Comparison of the figures that two functions return. Each goes first in every other round."""
    comparison = Comparison(baseline)
    turns = [(ours, comparison.ours), (theirs, comparison.theirs)]
    for _ in range(rounds):
        for measure, figures in turns:
            time.sleep(SETTLE_S)
            figures.append(measure())
        turns.reverse()
    return comparison


def decode_rate(engine, prompts, new_tokens=OUTPUT, tries=2):
    """Returns the decode tokens a second, from the difference between a long answer and a one-token one.

    The prompts are cached first, so that little of either is prefill. Noise only ever slows an answer, so each time is
    the best of `tries`.
    """
    engine.call("generate_cached", prompts, 1)
    first = min(engine.seconds("generate_cached", prompts, 1) for _ in range(tries))
    whole = min(engine.seconds("generate_cached", prompts, new_tokens) for _ in range(tries))
    return len(prompts) * (new_tokens - 1) / (whole - first)


def first_token_ms(engine, prompt):
    """Returns the milliseconds to the first token of an uncached prompt: the best of three tries."""
    return 1000 * min(engine.seconds("generate", [prompt], 1) for _ in range(3))


def answer_rate(engine, prompts, most):
    """Returns the tokens a second after the first token, over the answers to these prompts, one at a time."""
    answers = [engine.decode_answer(prompt, most) for prompt in prompts]
    return sum(len(tokens) - 1 for tokens, _ in answers) / sum(seconds for _, seconds in answers)


def mixed_rate(engine, text, count):
    """Returns the output tokens a second, prefill included, for `count` uncached prompts of mixed lengths."""
    generator = np.random.default_rng(0)
    prompts = [text[start : start + length] for start, length in enumerate(generator.integers(8, INPUT - 7, count))]
    lengths = generator.integers(4, OUTPUT - 3, count).tolist()
    return sum(lengths) / engine.seconds("mixed", prompts, lengths)


def log_probabilities(path):
    """Returns the log softmax of the logits in a .npy file."""
    logits = np.load(path).astype(np.float32, copy=False)
    logits -= logits.max(axis=-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return logits


def llama_settings(types, *words):
    """Returns a `HOW` with these words for each type of weights, with flash attention and without."""
    return [" ".join([weights, attention, *words]) for weights in types for attention in ("flash", "no-flash")]


@contextmanager
def busy_cores():
    """Keeps a process spinning on each core during the block."""
    with ExitStack() as processes:
        for core in os.sched_getaffinity(0):
            command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
            process = processes.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            processes.callback(process.kill)
            os.sched_setaffinity(process.pid, {core})
            process.stdout.readline()
        yield


def whole_command(*command, code=0, watch_memory=True):
    """Runs a command. Returns its seconds, and the most memory in MiB that it and its children held at once.

    Watching memory slows the command, and without `watch_memory` the figure is 0. Exits with the command's output
    unless its exit code is `code`.
    """
    os.sync()  # or it would pay for writing out the last command's files
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log, psutil.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
        while watch_memory and process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            except psutil.Error:
                continue
            time.sleep(0.03)
        if process.wait() != code:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - started, peak / 2**20


def command_seconds(*command):
    """Runs a command, and returns its seconds."""
    return whole_command(*command, watch_memory=False)[0]


class ModelBench:
    """Measures the rows for one of MODELS. An engine starts when a row first needs it, and ends with `processes`."""

    def __init__(self, size, flags, processes):
        self._size = size
        self._flags = flags
        self._processes = processes
        self._overrides = [f"backend={flags.backend}", *flags.override]
        self._engines = {}
        self._decode_trials = {}
        tokenizer = Tokenizer.from_file(f"{published(SMALL)}/tokenizer.json")  # every model here has this one
        self._text = tokenizer.encode((HERE / "text.txt").read_text()).ids[: BATCH * INPUT]
        assert len(self._text) == BATCH * INPUT
        self._prompts = [self._text[start : start + INPUT] for start in range(0, BATCH * INPUT, INPUT)]
        if size == "1b":  # fewer tokens, since each takes far longer
            self._model = random_1b(flags.folder)
            self._decode_rate = partial(decode_rate, prompts=self._prompts[:1], new_tokens=OUTPUT // 4)
            self._scored = self._text[:256]
        else:
            self._model = {"135m": SMALL, "360m": LARGE}[size]
            self._decode_rate = partial(decode_rate, prompts=self._prompts[:1])
            self._scored = self._text

    def measure(self, row):
        """Returns the Comparison for one of ROWS."""
        first_token = partial(first_token_ms, prompt=self._prompts[0])
        batch = partial(decode_rate, prompts=self._prompts, tries=1)
        rows = {
            "decode": lambda: self._compare("", self._float16_trials(), self._decode_rate),
            "int8": lambda: self._race("dtype=int8", llama_settings(["q8_0"]), self._decode_rate),
            "kl-int8": lambda: self._compare_kl("dtype=int8", "q8_0"),
            "int4": lambda: self._race("dtype=int4", llama_settings(["q4_0"]), self._decode_rate),
            "kl-int4": lambda: self._compare_kl("dtype=int4", "q4_0"),
            "open": self._open_questions,
            "batch": lambda: self._race("", llama_settings(FLOAT16, "batch"), batch),
            "mixed": self._mixed,
            "ttft": lambda: self._race("", llama_settings(FLOAT16), first_token, best=min),
            "ttft-int8": lambda: self._race("dtype=int8", llama_settings(["q8_0"]), first_token, best=min),
            "long": self._long_context,
            "run": self._cached_run,
            "build": self._build,
            "busy": self._busy,
            "idle": self._idle,
        }
        return rows[row]()

    def other_engines(self):
        """Returns the figures of each of OTHER_ENGINES. Each is measured once, and then stopped."""
        figures = {}
        for name, hows in OTHER_ENGINES.items():
            for how in hows:
                with ExitStack() as processes:
                    other = ModelBench(self._size, self._flags, processes)
                    engine = other._engine(name, how)
                    figures[f"{name} {how}"] = {
                        "TTFT, ms": first_token_ms(engine, self._prompts[0]),
                        "Decode, tokens/s": self._decode_rate(engine),
                        "At batch 8": decode_rate(engine, self._prompts, tries=1),
                        "KL": other._kl(name, how),
                    }
        return figures

    def _engine(self, name, how=""):
        """Returns the running engine with these settings, which is started and warmed up on first use."""
        if (name, how) not in self._engines:
            python = self._flags.python
            words = how
            if name == "pipeline":
                python = sys.executable
                words = " ".join([*self._overrides, how])
            engine = Remote(python, name, self._model, words, self._flags.folder, self._processes)
            engine.call("generate", [self._text[:8]], 2)
            self._engines[name, how] = engine
        return self._engines[name, how]

    def _trials(self, settings, measure):
        """Returns the figure that `measure` gives for each of these llama.cpp settings."""
        return {how: measure(self._engine("llama.cpp", how)) for how in settings}

    def _float16_trials(self):
        """Returns the decode rate of each 16-bit setting of llama.cpp. They are measured once."""
        if not self._decode_trials:
            self._decode_trials = self._trials(llama_settings(FLOAT16), self._decode_rate)
        return self._decode_trials

    def _fastest_float16(self):
        """Returns the 16-bit setting in which llama.cpp decodes fastest."""
        trials = self._float16_trials()
        return max(trials, key=trials.get)

    def _compare(self, overrides, trials, measure, *, best=max, rounds=None):
        """Returns `measure` of our engine beside that of the llama.cpp setting with the `best` of the trials."""
        how = best(trials, key=trials.get)
        ours = partial(measure, self._engine("pipeline", overrides))
        theirs = partial(measure, self._engine("llama.cpp", how))
        comparison = take_turns(f"llama.cpp {how}", ours, theirs, rounds or self._flags.rounds)
        comparison.trials = trials
        return comparison

    def _race(self, overrides, settings, measure, *, best=max):
        """Tries each llama.cpp setting with `measure`, and returns the comparison with the `best`."""
        return self._compare(overrides, self._trials(settings, measure), measure, best=best)

    def _open_questions(self):
        """Compares self-speculation with llama.cpp's fastest 16-bit mode, which may speculate too."""
        from workloads import MOST, OPEN, PROMPTS, Workloads  # transformers is slow to import

        flags = self._flags
        encoded = Workloads(flags.python, flags.folder, flags.rounds, flags.backend).encoded
        prompts = [encoded(question) for question in PROMPTS[OPEN]]
        plain = self._fastest_float16()
        settings = [plain, f"{plain} ngram", f"{plain} ngram draft"]
        trials = self._trials(settings, partial(answer_rate, prompts=prompts[:2], most=MOST))
        return self._compare("speculate=self", trials, partial(answer_rate, prompts=prompts, most=MOST))

    def _mixed(self):
        """Compares throughput on mixed lengths, in one round: it is as long as a round of all the other rows."""
        trials = self._trials(llama_settings(FLOAT16, "batch"), partial(mixed_rate, text=self._text, count=BATCH))
        measure = partial(mixed_rate, text=self._text, count=MIXED_PROMPTS)
        return self._compare("", trials, measure, rounds=1)

    def _long_context(self):
        """Compares decoding after a long prompt. Its prefill is slow, so only the faster type of weights is tried."""
        weights = self._fastest_float16().split()[0]
        prompt = np.resize(self._text, LONG_INPUT).tolist()
        measure = partial(decode_rate, prompts=[prompt], new_tokens=OUTPUT // 2)
        return self._race(
            f"limits=latency limits.max_seq_len={LONG_SEQ_LEN}", llama_settings([weights], "long"), measure
        )

    def _save_logits(self, name, how):
        """Returns the .npy file of an engine's logits for the scored text. A peer's is made once, and kept."""
        if name == "pipeline":
            path = self._flags.folder / "logits.npy"
        else:
            path = self._flags.folder / f"logits-{self._size}-{name}-{how}.npy"
        if name == "pipeline" or not path.exists():
            partial_path = path.with_suffix(".partial.npy")
            self._engine(name, how).call("save_logits", self._scored, str(partial_path))
            partial_path.rename(path)
        return path

    def _kl(self, name, how):
        """Returns an engine's mean KL divergence from transformers in float32."""
        reference = log_probabilities(self._save_logits("transformers", "float32"))
        own = log_probabilities(self._save_logits(name, how))
        return float((np.exp(reference) * (reference - own)).sum(axis=-1).mean())

    def _compare_kl(self, overrides, weights):
        ours = self._kl("pipeline", overrides)
        theirs = self._kl("llama.cpp", weights)
        return Comparison(f"llama.cpp {weights}", [ours], [theirs])

    def _cached_run(self):
        story = ["prompts.text=Once upon a time", "prompts.chat=false"]
        story += ["generation.max_new_tokens=32", "generation.ignore_eos=true"]
        settings = [f"model={self._model}", f"output_dir={self._flags.folder}/ours", *self._overrides]
        ours = partial(command_seconds, sys.executable, "-m", "pipeline", "run", *settings, *story)
        theirs = partial(command_seconds, self._flags.python, "-c", PLAIN_SCRIPT)
        ours()  # builds the engine, if it is not cached
        return take_turns("transformers", ours, theirs, self._flags.rounds)

    def _build(self):
        def build_seconds(*overrides):
            """Returns the seconds to convert and build in an empty cache."""
            with tempfile.TemporaryDirectory(dir=self._flags.folder) as fresh:
                settings = [f"model={self._model}", f"output_dir={fresh}", *overrides]
                return command_seconds(sys.executable, "-m", "pipeline", "build", *settings)

        ours = partial(build_seconds, *self._overrides)
        theirs = partial(build_seconds, "backend=onnxruntime")
        return take_turns("onnxruntime", ours, theirs, self._flags.rounds)

    def _busy(self):
        # One try, since the best of several would be the one that the busy processes disturbed least.
        rate = partial(self._decode_rate, self._engine("pipeline"), tries=1)
        return take_turns("quiet", busy_cores()(rate), rate, self._flags.rounds)

    def _idle(self):
        engine = self._engine("pipeline")
        engine.call("generate", self._prompts[:1], 8)
        time.sleep(1)
        before = engine.call("cpu_seconds")[1]
        time.sleep(IDLE_S)
        after = engine.call("cpu_seconds")[1]
        return Comparison("elapsed", [after - before], [IDLE_S])


def print_table(header, lines):
    """Prints a Markdown table. Its first column is text, and the rest are figures."""
    print(f"\n| {' | '.join(header)} |")
    print(f"|---|{'--:|' * (len(header) - 1)}")
    for line in lines:
        print(f"| {' | '.join(line)} |")


def rounded(figure):
    """Returns a figure as text with three significant digits."""
    return np.format_float_positional(figure, precision=3, fractional=False, trim="-")


def ratio_cell(name, size, results):
    """Returns the median ratio beside its target, or nothing for a cell that was not measured."""
    if (name, size) not in results:
        return ""
    ratio = median(results[name, size].ratios)
    target = ROWS[name].targets[size]
    if ROWS[name].at_most:
        sign = "≤"
        met = ratio <= target
    else:
        sign = "≥"
        met = ratio >= target
    if met:
        return f"{rounded(ratio)} ({sign} {target:.3g})"
    return f"{rounded(ratio)} ({sign} {target:.3g}, **missed**)"


def figures_line(name, size, comparison):
    """Returns the cells that give one comparison's figures, its baseline and the range of its ratios."""
    return [
        f"{size} {name}, {ROWS[name].unit}",
        rounded(median(comparison.ours)),
        rounded(median(comparison.theirs)),
        comparison.baseline,
        f"{min(comparison.ratios):.2f} to {max(comparison.ratios):.2f}",
    ]


def report(results, sizes):
    """Prints the ratios beside their targets, and then the figures behind them."""
    names = [name for name in ROWS if any((name, size) in results for size in sizes)]
    lines = [[ROWS[name].title, *(ratio_cell(name, size, results) for size in sizes)] for name in names]
    print_table(["Ratio (target)", *(MODELS[size] for size in sizes)], lines)
    lines = [figures_line(name, size, comparison) for (name, size), comparison in results.items()]
    print_table(["Median", "Ours", "Baseline", "Which is", "Range of ratios"], lines)


def save(path, setup, results):
    """Writes every round's figures as JSON."""
    rows = [
        {"row": name, "model": size, "unit": ROWS[name].unit, "target": ROWS[name].targets[size]}
        | {"at_most": ROWS[name].at_most, "ratio": median(comparison.ratios)}
        | asdict(comparison)
        for (name, size), comparison in results.items()
    ]
    path.write_text(json.dumps(setup | {"rows": rows}, indent=2))


def names_from(choices):
    """Returns an argparse type that reads a comma-separated list of these choices."""

    def parse(text):
        names = text.lower().split(",")
        for name in names:
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return names

    return parse


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--models", type=names_from(MODELS), default=list(MODELS), help=f"of {','.join(MODELS)}")
    parser.add_argument("--rows", type=names_from(ROWS), default=list(ROWS), help=f"of {', '.join(ROWS)}")
    parser.add_argument("--override", action="append", default=[], help="a setting for our engines; may be repeated")
    parser.add_argument("--others", action="store_true", help=f"also times {', '.join(OTHER_ENGINES)} on 135m")
    parser.add_argument("--json", type=Path, help="for the raw figures; by default results.json in the folder")
    flags = parser.parse_args()
    flags.folder = flags.folder.absolute()
    flags.folder.mkdir(parents=True, exist_ok=True)
    path = flags.json or flags.folder / "results.json"
    backend = pipeline.plan([f"backend={flags.backend}", f"output_dir={flags.folder}/ours"]).engine.backend
    setup = {"processor": cpu_model_name(), "threads": THREADS, "backend": backend, "overrides": flags.override}

    sizes = [size for size in MODELS if size in flags.models]
    results = {}
    for size in sizes:
        with ExitStack() as processes:
            bench = ModelBench(size, flags, processes)
            for name in flags.rows:
                if size not in ROWS[name].targets:
                    continue
                started = time.perf_counter()
                results[name, size] = bench.measure(name)
                save(path, setup, results)  # now, so that a run that fails keeps its earlier rows
                seconds = time.perf_counter() - started
                print(f"{size} {name}: {ratio_cell(name, size, results)} in {seconds:.0f} s", file=sys.stderr)

    print(f"backend={backend} on {THREADS} cores of {setup['processor']}. The raw figures are in {path}.")
    report(results, sizes)
    if flags.others:
        with ExitStack() as processes:
            others = ModelBench("135m", flags, processes).other_engines()
        save(path, setup | {"others": others}, results)
        columns = next(iter(others.values()))
        print_table(["Engine", *columns], [[name, *map(rounded, each.values())] for name, each in others.items()])


if __name__ == "__main__":
    main()
