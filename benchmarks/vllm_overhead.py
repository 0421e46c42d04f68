"""What `backend=vllm` adds to vLLM's own time for 64 requests. It exits 1 if that is over 5%.

python benchmarks/vllm_overhead.py backend.command=PROGRAM [OVERRIDE...]

One server answers both sides in turns. vLLM's own time is that of its cheapest client: all prompts in one request, with
no streaming. Ours is that of `generate`, which sends each request by itself.
"""

import sys

import numpy as np
import psutil
from launching import in_turns, report

import pipeline
from pipeline.client import COMPLETIONS_ROUTE, OpenAIClient

REQUESTS = 64
INPUT = 64
OUTPUT = 64
ROUNDS = 5
TARGET = 1.05


def client_of_the_server() -> OpenAIClient:
    """Returns a client for the vLLM that this process has started."""
    for process in psutil.Process().children(recursive=True):
        ports = [word.removeprefix("--port=") for word in process.cmdline() if word.startswith("--port=")]
        if ports:
            key = process.environ()["VLLM_API_KEY"]
            return OpenAIClient(f"http://127.0.0.1:{ports[0]}/v1", 600, key, use_proxy=False)
    raise SystemExit("No vLLM is running.")


def main(overrides: list[str]) -> int:
    prompts = np.random.default_rng(0).integers(100, 20_000, (REQUESTS, INPUT)).tolist()
    limits = [f"limits.max_batch_size={REQUESTS}", f"limits.max_seq_len={2 * (INPUT + OUTPUT)}"]
    body = {"prompt": prompts, "max_tokens": OUTPUT, "temperature": 0, "ignore_eos": True}
    with pipeline.load(["backend=vllm", "prefix_reuse=false", *limits, *overrides]) as engine:
        client = client_of_the_server()
        seconds = in_turns(
            lambda: engine.generate(prompts, max_new_tokens=OUTPUT, ignore_eos=True),
            lambda: client.complete(COMPLETIONS_ROUTE, body),
            ROUNDS,
        )
    print(f"vLLM's own time: {np.median([own for _, own in seconds]):.2f} s")
    ratio = report("Our time over vLLM's own", [ours / own for ours, own in seconds], f"at most {TARGET}")
    return 0 if ratio <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
