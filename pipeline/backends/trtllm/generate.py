"""Runs the prompts of job.json through ./engine, and prints a line of JSON for each.

`pipeline export` copies this file, and a run shares its functions. It needs TensorRT-LLM and nothing else, and one
MPI rank for each rank file.
"""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent


def usable_stop_words(stop_words: list[list[int]], prompt: Sequence[int]) -> list[list[int]]:
    """TensorRT-LLM looks for them in the whole sequence, so none may begin in the prompt."""
    return [word for word in stop_words if all(list(prompt[-n:]) != word[:n] for n in range(1, len(word)))]


def make_request(
    prompt: Sequence[int],
    arguments: dict[str, Any],
    stop_words: list[list[int]],
    *,
    streaming: bool = False,
    **logits: bool,
) -> Any:
    """Returns a request for the executor. The runner's `generate` has one seed a batch, and no finish reasons."""
    import torch
    from tensorrt_llm.bindings import executor

    sampling = dict(arguments)
    sampling["beam_width"], sampling["seed"] = sampling.pop("num_beams"), sampling.pop("random_seed")
    return executor.Request(
        input_token_ids=list(prompt),
        max_tokens=sampling.pop("max_new_tokens"),
        end_id=sampling.pop("end_id"),
        pad_id=sampling.pop("pad_id"),
        embedding_bias=torch.tensor(sampling.pop("embedding_bias")) if "embedding_bias" in sampling else None,
        sampling_config=executor.SamplingConfig(**sampling),
        output_config=executor.OutputConfig(exclude_input_from_output=True, **logits),
        stop_words=usable_stop_words(stop_words, prompt) or None,
        streaming=streaming,
        return_all_generated_tokens=streaming and arguments["num_beams"] > 1,
    )


def best_beam(beams: Sequence[Sequence[int]], reasons: Sequence[str], end_id: int) -> list[int]:
    """Of a finished request, with the end_id that TensorRT-LLM leaves out, unless it may have been cut off instead."""
    cut_off = "length" in map(str.lower, reasons) and len(beams[0]) == max(map(len, beams))
    return [*beams[0], *[end_id] * (end_id >= 0 and not cut_off)]


def final_tokens(result: Any, end_id: int) -> list[int]:
    return best_beam(result.output_token_ids, [reason.name for reason in result.finish_reasons], end_id)


def decoder(kept: dict[str, int]) -> Callable[[list[int]], str]:
    """`kept` has the special tokens, if they are to stay in the text."""
    if (file := HERE / "tokenizer/tokenizer.json").exists():
        from tokenizers import Tokenizer

        return partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=not kept)
    if (file := HERE / "tokenizer/tokenizer.model").exists():
        from sentencepiece import SentencePieceProcessor

        pieces, names = SentencePieceProcessor(model_file=str(file)), {token: name for name, token in kept.items()}
        size = pieces.get_piece_size()
        return lambda ids: "".join(
            "".join(names[token] for token in run) if named else pieces.decode([t for t in run if t < size])
            for named, run in groupby(ids, names.__contains__)
        )
    return lambda ids: ""


def added(decode: Callable[[list[int]], str], prompt: list[int], tokens: list[int]) -> str:
    whole = decode(prompt + tokens)
    return whole[len(commonprefix([decode(prompt), whole])) :]  # noqa: RUF071  (these are texts, not paths)


def finished(tokens: list[int], job: dict[str, Any], decode: Callable[[list[int]], str]) -> dict[str, Any]:
    tokens = tokens[: job["generate"]["max_new_tokens"]]
    for length, token in enumerate(tokens, 1):
        ended = token in job["end_token_ids"]
        if ended or job["stop"]:
            text = decode(tokens[: length - ended])
            cuts = [text.index(stop) for stop in job["stop"] if stop in text]
            if ended or cuts:
                return {"token_ids": tokens[:length], "text": text[: min(cuts, default=None)], "finish_reason": "stop"}
    return {"token_ids": tokens, "text": decode(tokens), "finish_reason": "length"}


def main() -> list[str]:
    """Returns a message for each prompt that got no answer."""
    from tensorrt_llm import mpi_rank
    from tensorrt_llm.runtime import ModelRunnerCpp

    job = json.loads((HERE / "job.json").read_bytes())
    if not job["prompts"]:
        return ["job.json has no prompts. To put yours in it, export again with serve.export_answers=true."]
    decode = decoder(job["kept_special_tokens"])
    runner = ModelRunnerCpp.from_dir(str(HERE / "engine"), rank=mpi_rank(), **job["load"])
    if mpi_rank():
        return []  # its runner serves rank 0 until that one ends
    rows, arguments = job["prompts"], job["generate"]
    requests = [make_request(row["prompt_token_ids"], arguments, job["stop_words"]) for row in rows]
    request_ids = [runner.session.enqueue_request(request) for request in requests]
    failures = []
    for row, request_id in zip(rows, request_ids, strict=True):
        response = runner.session.await_responses(request_id)[-1]
        if response.has_error():
            failures.append(f"Prompt {row['index']} failed: {response.error_msg}")
            continue
        text_of = partial(added, decode, row["prompt_token_ids"] if job["continues_text"] else [])
        answer = finished(final_tokens(response.result, arguments["end_id"]), job, text_of)
        is_short = answer["finish_reason"] == "length" and len(answer["token_ids"]) < arguments["max_new_tokens"]
        if is_short and arguments["num_beams"] == 1:
            failures.append(f"Prompt {row['index']} was cut short, since the KV cache is too small. Free the GPU.")
            continue
        print(json.dumps(row | answer), flush=True)
    return failures


if __name__ == "__main__":
    sys.exit("\n".join(main()) or 0)
