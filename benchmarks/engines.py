"""One engine behind a line protocol, so that it can live in another environment and take turns with the rest.

Run as `python engines.py NAME MODEL HOW FOLDER`. Each line of input is a JSON list: a method and its arguments.
`HOW` is overrides for this project. For a peer it is a type of weights, and then perhaps `ngram`, `draft` or `cache`,
and for llama.cpp the words of LLAMA_FLAGS.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

HERE = Path(__file__).parent
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_1B = {  # Llama 3.2 1B's dimensions
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
THREADS = len(os.sched_getaffinity(0))
BATCH = 8
LONG_SEQ_LEN = 4352
SETTLE_S = 0.1  # the last engine's threads spin for a moment before they sleep
# The words that a `HOW` may have for llama.cpp. Without `batch` or `long`, it serves one sequence of 2,048 tokens.
LLAMA_FLAGS = {
    "flash": {"--flash-attn": "on"},
    "no-flash": {"--flash-attn": "off"},
    "batch": {"--parallel": BATCH, "--ctx-size": BATCH * 256},
    "long": {"--ctx-size": LONG_SEQ_LEN},
}
RUNNING = ExitStack()  # what this process must close when its input ends


def argument_parser(description):
    """Returns a parser with the options of every script that runs these engines."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("python", help="of the environment that holds requirements.txt and llama.cpp")
    parser.add_argument("--backend", default="auto", help="ours")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("outputs/bench"), help="keeps the files that are built")
    return parser


def published(model):
    """Returns the local folder of a model. One on the hub is downloaded if it is not cached."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")


def random_1b(folder):
    """Returns a Hugging Face folder of LLAMA_1B with random bfloat16 weights, and writes it if it is missing."""
    saved = folder / "Llama-1B-random"
    if saved.exists():
        return str(saved)

    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    partial = saved.with_suffix(".partial")
    AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype="bfloat16").save_pretrained(partial)
    for name in ("tokenizer.json", "tokenizer_config.json"):  # llama.cpp converts only tokenizers that it knows
        shutil.copyfile(Path(published(SMALL), name), partial / name)
    partial.rename(saved)
    return str(saved)


def shared(tokens, others):
    """Returns the length of the prefix that the two lists of tokens share."""
    return sum(takewhile(bool, map(eq, tokens, others)))


class Remote:
    """Starts this script for one engine, waits until it has loaded, and calls it. The ExitStack `processes` ends it."""

    def __init__(self, python, name, model, how, folder, processes):
        log = processes.enter_context((folder / "engines.log").open("a"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        command = [python, __file__, name, model, how, folder]
        self._process = processes.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))
        self._log = log.name
        self._reply()  # one at a time, since they share what they build

    def call(self, *call):
        """Calls an engine's method, given its name and arguments. Returns the seconds that it took, and its result."""
        print(json.dumps(call), file=self._process.stdin)
        return self._reply()

    def seconds(self, *call):
        """Calls a method of the engine, and returns only the seconds that it took."""
        return self.call(*call)[0]

    def decode_answer(self, prompt, most, *more):
        """Returns an answer's token ids, and the seconds after its first token. `more` goes to `answer`."""
        time.sleep(SETTLE_S)
        first = self.seconds("answer", prompt, 1, *more)
        whole, tokens = self.call("answer", prompt, most, *more)
        return tokens, whole - first

    def _reply(self):
        """Returns the engine's next line of JSON. Exits if the engine has failed."""
        return json.loads(self._process.stdout.readline() or sys.exit(f"An engine failed. See {self._log}."))


class Engine:
    """The methods that are timed. Prompts are lists of token ids."""

    def generate(self, prompts, new_tokens):
        """Generates exactly `new_tokens` greedy tokens for each prompt, past any end token, and discards them."""
        raise NotImplementedError

    def generate_cached(self, prompts, new_tokens):
        """Generates as `generate` does, but from the prefix cache if the engine has one."""
        self.generate(prompts, new_tokens)

    def answer(self, prompt, most):
        """Returns the greedy answer's token ids, up to an end token or `most` tokens."""
        raise NotImplementedError

    def logits(self, ids):
        """Returns the logits that predict ids[1:]."""
        raise NotImplementedError

    def mixed(self, prompts, lengths):
        """Generates answers of these lengths. By default it runs static batches, each to its longest answer."""
        for start in range(0, len(prompts), BATCH):
            self.generate(prompts[start : start + BATCH], max(lengths[start : start + BATCH]))

    def save_logits(self, ids, path):
        """Saves the logits that predict ids[1:] as a .npy file."""
        np.save(path, self.logits(ids))


class ServedEngine(Engine):
    """An engine behind a server with continuous batching."""

    def mixed(self, prompts, lengths):
        with ThreadPoolExecutor(2 * BATCH) as clients:  # so that a request is waiting whenever one ends
            list(clients.map(self.generate, ([prompt] for prompt in prompts), lengths))


class Pipeline(ServedEngine):
    """`pipeline serve`. Only the logits come from `pipeline.load`."""

    def __init__(self, model, how, folder):
        from serving import serving

        self._settings = [f"model={model}", f"output_dir={folder}/ours", *how]
        self._caches = "prefix_reuse=true" in how
        self._server = RUNNING.enter_context(serving(self._settings))

    def _ask(self, prompt, most, *, cached, **more):
        """Returns the token ids of the first answer to a request for at most `most` tokens, with the fields `more`."""
        asked = {"prompt": prompt, "max_tokens": most, "temperature": 0} | more
        if not cached:
            asked["cache_salt"] = uuid4().hex
        tokens = self._server.tokens(**asked)
        assert tokens is not None, "the server refused a request"
        return tokens

    def generate(self, prompts, new_tokens):
        assert len(self._ask(prompts, new_tokens, cached=False)) == new_tokens

    def generate_cached(self, prompts, new_tokens):
        assert len(self._ask(prompts, new_tokens, cached=True)) == new_tokens

    def answer(self, prompt, most, temperature=0.0):
        return self._ask(prompt, most, cached=self._caches, ignore_eos=False, temperature=temperature, seed=0)

    def logits(self, ids):
        import pipeline

        with pipeline.load(self._settings) as engine:
            return engine.score([ids], logits=True)[0].logits

    def cpu_seconds(self):
        """Returns the CPU time that the server and its ranks have used."""
        processes = [self._server.process, *self._server.process.children(recursive=True)]
        return sum(times.user + times.system for times in (each.cpu_times() for each in processes))


class Transformers(Engine):
    def __init__(self, model, how, folder):
        import torch
        from transformers import AutoModelForCausalLM, DynamicCache

        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        self._tensor, self._model = torch.tensor, AutoModelForCausalLM.from_pretrained(model, dtype=how[0])
        self._more, self._held = {"prompt_lookup_num_tokens": 8} if "ngram" in how else {}, []
        if "draft" in how:
            self._more["assistant_model"] = AutoModelForCausalLM.from_pretrained(SMALL, dtype=how[0])
        if "cache" in how:
            self._more["past_key_values"] = DynamicCache()

    def answer(self, prompt, most):
        if self._held and (cache := self._more.get("past_key_values")) is not None:
            cache.crop(shared(self._held, prompt[:-1]) - cache.get_seq_length())
        ids = self._tensor([prompt])
        whole = self._model.generate(ids, attention_mask=ids >= 0, do_sample=False, max_new_tokens=most, **self._more)
        self._held = whole[0, :-1].tolist()
        return whole[0, len(prompt) :].tolist()

    def generate(self, prompts, new_tokens):
        longest = max(map(len, prompts))
        ids = self._tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        self._model.generate(ids, attention_mask=ids > 0, do_sample=False, **lengths)

    def logits(self, ids):
        return self._model(self._tensor([ids])).logits[0, :-1].numpy()


class CTranslate2(Engine):
    def __init__(self, model, how, folder):
        import ctranslate2
        from transformers import AutoTokenizer

        if not (built := folder / f"CTranslate2-{Path(model).name}-{how[0]}").exists():
            ctranslate2.converters.TransformersConverter(model).convert(str(built), quantization=how[0])
        self._generator = ctranslate2.Generator(str(built), compute_type=how[0], intra_threads=THREADS)
        self._pieces = AutoTokenizer.from_pretrained(model).convert_ids_to_tokens

    def generate(self, prompts, new_tokens):
        lengths = {"max_length": new_tokens, "min_length": new_tokens, "include_prompt_in_result": False}
        results = self._generator.generate_batch([self._pieces(prompt) for prompt in prompts], **lengths)
        assert len(results[0].sequences_ids[0]) == new_tokens

    def logits(self, ids):
        return np.array(self._generator.forward_batch([ids]))[0, :-1]


def genai_builder(python, model, weights, built):
    """Returns the command that builds the model for onnxruntime-genai in the folder `built`."""
    how = ["-p", weights.replace("float", "fp"), "-e", "cpu", "-c", built.parent / "genai-cache"]
    return [python, "-m", "onnxruntime_genai.models.builder", "-i", published(model), "-o", built, *how]


class GenAI(Engine):
    def __init__(self, model, how, folder):
        import onnxruntime_genai

        if not ((built := folder / f"genai-{Path(model).name}-{how[0]}") / "genai_config.json").exists():
            subprocess.run(genai_builder(sys.executable, model, how[0], built), check=True)
        self._caches, self._generator, self._held = "cache" in how, None, []
        config = onnxruntime_genai.Config(str(built))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
        self._genai, self._model = onnxruntime_genai, onnxruntime_genai.Model(config)

    def _start(self, prompts, new_tokens):
        """Returns a generator that has read the prompts, and is set to generate exactly `new_tokens` greedy tokens."""
        length, settings = len(prompts[0]) + new_tokens, self._genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=length, min_length=length, batch_size=len(prompts), do_sample=False)
        generator = self._genai.Generator(self._model, settings)
        generator.append_tokens(np.array(prompts, np.int32))
        return generator

    def generate(self, prompts, new_tokens):
        generator = self._start(prompts, new_tokens)
        for _ in range(new_tokens):
            generator.generate_next_token()

    def answer(self, prompt, most):
        if not self._generator:
            settings = self._genai.GeneratorParams(self._model)
            settings.set_search_options(max_length=2048, do_sample=False)
            self._generator = self._genai.Generator(self._model, settings)
        kept = shared(self._held, prompt[:-1]) * self._caches
        self._generator.rewind_to(kept)
        self._generator.append_tokens(np.array([prompt[kept:]], np.int32))
        for _ in range(most):
            if not self._generator.is_done():
                self._generator.generate_next_token()
        self._held = self._generator.get_sequence(0).tolist()[:-1]
        return self._generator.get_sequence(0).tolist()[len(prompt) :]

    def logits(self, ids):
        return self._start([ids], 1).get_output("logits")[0, :-1]


class LlamaCpp(ServedEngine):
    """llama.cpp's server, as `make bench` builds it for this machine. Only the logits come from its Python binding."""

    def __init__(self, model, how, folder):
        self._home = Path(sys.prefix) / "llama.cpp"
        self._file = self._gguf(model, how[0], folder)
        self._caches = "cache" in how
        options = {"--parallel": 1, "--ctx-size": 2048, "--cache-ram": 0}
        for word in how:
            options |= LLAMA_FLAGS.get(word, {})
        flags = [word for option in options.items() for word in option]
        kinds = [f"{kind}-simple" for kind in ("ngram", "draft") if kind in how]
        if kinds:
            flags += ["--spec-type", ",".join(kinds), "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8]
        if "draft" in how:
            flags += ["--model-draft", self._gguf(SMALL, "q4_0", folder), "--spec-draft-n-max", 3]
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        command = [self._home / "build/bin/llama-server", "--model", self._file, "--threads", THREADS, *flags]
        server = RUNNING.enter_context(subprocess.Popen(list(map(str, [*command, "--port", self._port]))))
        RUNNING.callback(server.terminate)
        while server.poll() is None:
            with suppress(OSError):
                self._ask([1], 1)
                return
            time.sleep(0.1)
        raise RuntimeError("llama-server did not start")

    def _gguf(self, model, weights, folder):
        """Returns the model's GGUF file with this type of weights, and makes the file if it is missing."""
        file = folder / f"{Path(model).name}-{weights}.gguf"
        if file.exists():
            return file

        partial = file.with_suffix(".partial")
        if weights == "bf16":
            converter = self._home / "vendor/llama.cpp/convert_hf_to_gguf.py"
            command = [sys.executable, converter, published(model), "--outtype=bf16", "--outfile", partial]
        else:
            command = [self._home / "build/bin/llama-quantize", self._gguf(model, "bf16", folder), partial, weights]
        subprocess.run(command, check=True)
        return partial.rename(file)

    def _ask(self, prompt, most, **more):
        """Returns the server's JSON reply to a greedy request for at most `most` tokens, with the fields `more`."""
        asked = {"prompt": prompt, "n_predict": most, "temperature": 0, "samplers": ["top_k"], "top_k": 1}
        body = json.dumps(asked | {"cache_prompt": self._caches, "return_tokens": True} | more).encode()
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self._port}/completion", body) as reply:
            return json.load(reply)

    def generate(self, prompts, new_tokens, *, cached=False):
        replies = self._ask(prompts, new_tokens, ignore_eos=True, cache_prompt=cached)
        if len(prompts) == 1:
            replies = [replies]
        assert all(reply["tokens_predicted"] == new_tokens for reply in replies)

    def generate_cached(self, prompts, new_tokens):
        self.generate(prompts, new_tokens, cached=True)

    def answer(self, prompt, most):
        return self._ask(prompt, most, id_slot=0)["tokens"]

    def logits(self, ids):
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self._home / "build/bin")
        sys.path.append(str(self._home))
        from llama_cpp import Llama

        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        model = Llama(str(self._file), n_ctx=len(ids), logits_all=True, verbose=False, **threads)
        model.eval(ids)
        return model.scores[: len(ids) - 1]


ENGINES = {
    "pipeline": Pipeline,
    "transformers": Transformers,
    "CTranslate2": CTranslate2,
    "onnxruntime-genai": GenAI,
    "llama.cpp": LlamaCpp,
}


def main(name, model, how, folder):
    """Loads the engine, prints `null` once it is ready, and answers each line of input with [seconds, result]."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with RUNNING:
        engine = ENGINES[name](model, how.split(), Path(folder))
        print("null", file=replies)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            started = time.perf_counter()
            result = getattr(engine, method)(*arguments)
            print(json.dumps([time.perf_counter() - started, result]), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
