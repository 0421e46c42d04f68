"""transformers in a worker process: it makes a random model, and saves it or generates with it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, StaticCache

from benchmarks.gpu.worker import Measure, work

_WARM_UP_TOKENS = 6  # torch.compile records its CUDA graph on the third step
_BLOCK_SIZE = 256  # transformers' default
_COMPARED_TOKENS = 256


def _random_model(shape: dict[str, Any], device: str) -> Any:
    """Returns a random bfloat16 model of this shape, which has the same weights in every process."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=None)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@contextmanager
def _saved(model: Any, folder: str) -> Iterator[Measure]:
    """Saves the model in `folder`, and yields a function that compares it in bfloat16 with itself in float32."""
    model.save_pretrained(folder, max_shard_size="2GB")

    def own_error() -> dict[str, float]:
        """Returns `top1_agreement` and `kl` over random tokens. The model is left in float32."""
        ids = torch.randint(model.config.vocab_size, (4, _COMPARED_TOKENS // 4), device=model.device)
        narrow = model(ids).logits.float().log_softmax(-1)
        exact = model.float()(ids).logits.log_softmax(-1)
        return {
            "top1_agreement": (narrow.argmax(-1) == exact.argmax(-1)).float().mean().item(),
            "kl": (exact.exp() * (exact - narrow)).sum(-1).mean().item(),
        }

    yield own_error


@contextmanager
def _static_cache(model: Any, prompts: list[list[int]], lengths: list[int]) -> Iterator[Measure]:
    """Warms up, and yields a function that times `generate` and returns `seconds`, `output_tokens` and `compiled`.

    The prompts are one padded batch, which runs until its longest answer ends. On a GPU the decode step is compiled.
    """
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device)
    cache = StaticCache(config=model.config, max_cache_len=width + max(lengths))  # one, so that graphs are reused

    def timed(new_tokens: int) -> dict[str, float]:
        """Generates the batch. Returns `seconds`, and the `output_tokens` that are within each request's length."""
        cache.reset()
        started = time.perf_counter()
        settings = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
        answers = model.generate(ids, attention_mask=mask, past_key_values=cache, **settings)[:, width:].tolist()
        wanted = sum(len(answer[:length]) for answer, length in zip(answers, lengths, strict=True))
        return {"seconds": time.perf_counter() - started, "output_tokens": wanted}

    for _ in range(2):
        timed(min(_WARM_UP_TOKENS, max(lengths)))
    torch.cuda.empty_cache()
    yield lambda: timed(max(lengths)) | {"compiled": hasattr(model, "_compiled_call")}


@contextmanager
def _continuous_batching(model: Any, prompts: list[list[int]], lengths: list[int]) -> Iterator[Measure]:
    """Warms up, and yields a function that times the requests and returns `seconds`, `output_tokens` and `attention`.

    transformers makes its own choice of attention, CUDA graphs and overlap. The cache holds every request.
    """
    blocks = sum((len(prompt) + length) // _BLOCK_SIZE + 1 for prompt, length in zip(prompts, lengths, strict=True))
    batching = ContinuousBatchingConfig(
        num_blocks=2 * blocks,  # it stops taking prompts well before the cache is full
        max_batch_tokens=min(4096, sum(map(len, prompts))),
        max_requests_per_batch=len(prompts),
        allow_block_sharing=False,  # or the timed pass would reuse the warm-up's prompts
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=max(lengths))
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager:

        def timed(most_tokens: int) -> dict[str, float]:
            """Answers every prompt with at most `most_tokens`, and returns `seconds` and `output_tokens`."""
            started = time.perf_counter()
            for prompt, length in zip(prompts, lengths, strict=True):
                manager.add_request(prompt, max_new_tokens=min(length, most_tokens))
            tokens = 0
            for _ in prompts:
                result = manager.get_result()
                if not result or result.error:
                    raise RuntimeError(f"A request failed: {result and result.error}")
                tokens += len(result.generated_tokens)
            return {"seconds": time.perf_counter() - started, "output_tokens": tokens}

        timed(_WARM_UP_TOKENS)
        yield lambda: timed(max(lengths)) | {"attention": model.config._attn_implementation}


_MODES = {"save": _saved, "static_cache": _static_cache, "continuous_batching": _continuous_batching}


@contextmanager
def _warmed_up(mode: str, shape: dict[str, Any], device: str, **arguments: Any) -> Iterator[Measure]:
    """Makes the random model, prepares one of _MODES with it, and yields the function that measures."""
    with torch.no_grad(), _MODES[mode](_random_model(shape, device), **arguments) as measure:
        yield measure


if __name__ == "__main__":
    work(_warmed_up)
