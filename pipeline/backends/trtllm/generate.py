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
    """Returns the stop words, without any whose first tokens end the prompt.

    TensorRT-LLM matches against the whole sequence, so it would stop at a word that began in the prompt.
    """
    return [word for word in stop_words if not _begins_in_prompt(word, prompt)]


def _begins_in_prompt(word: list[int], prompt: Sequence[int]) -> bool:
    """Returns whether the prompt ends with the first tokens of the stop word."""
    return any(list(prompt[-length:]) == word[:length] for length in range(1, len(word)))


def make_request(
    prompt: Sequence[int],
    arguments: dict[str, Any],
    stop_words: list[list[int]],
    *,
    streaming: bool = False,
    **logits: bool,
) -> Any:
    """Returns a request for the executor. `logits` are flags of `OutputConfig`, such as `return_context_logits`.

    The runner's own `generate` is not used, since it has one seed for a batch, and no finish reasons.
    """
    import torch
    from tensorrt_llm.bindings import executor

    sampling = dict(arguments)
    sampling["beam_width"] = sampling.pop("num_beams")
    sampling["seed"] = sampling.pop("random_seed")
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
    """Returns the tokens of a finished request's best beam.

    TensorRT-LLM leaves out the end_id, so it is put back, unless the beam may have been cut off instead.
    """
    token_ids = list(beams[0])
    may_be_cut_off = "length" in map(str.lower, reasons) and len(token_ids) == max(map(len, beams))
    if end_id >= 0 and not may_be_cut_off:
        token_ids.append(end_id)
    return token_ids


def final_tokens(result: Any, end_id: int) -> list[int]:
    """Returns the tokens of the best beam in the executor's final result for a request."""
    return best_beam(result.output_token_ids, [reason.name for reason in result.finish_reasons], end_id)


def load_decoder(kept_special_tokens: dict[str, int]) -> Callable[[list[int]], str]:
    """Returns a function from token ids to text. It drops special tokens if `kept_special_tokens` is empty.

    If the export has no tokenizer, the text is always empty.
    """
    json_file = HERE / "tokenizer/tokenizer.json"
    if json_file.exists():
        from tokenizers import Tokenizer

        return partial(Tokenizer.from_file(str(json_file)).decode, skip_special_tokens=not kept_special_tokens)

    model_file = HERE / "tokenizer/tokenizer.model"
    if model_file.exists():
        from sentencepiece import SentencePieceProcessor

        processor = SentencePieceProcessor(model_file=str(model_file))
        special_names = {token_id: name for name, token_id in kept_special_tokens.items()}
        if special_names:
            special_names[processor.unk_id()] = processor.id_to_piece(processor.unk_id())
        return partial(_decode_sentencepiece, processor, special_names)
    return lambda token_ids: ""


def _decode_sentencepiece(processor: Any, special_names: dict[int, str], token_ids: list[int]) -> str:
    """Returns the tokens' text, with those in `special_names` by name. Other special ids, like <unk>, are dropped."""
    vocab_size = processor.get_piece_size()
    parts = []
    for is_special, run in groupby(token_ids, lambda token_id: token_id in special_names):
        if is_special:
            parts += [special_names[token_id] for token_id in run]
        else:
            pieces = [token_id for token_id in run if token_id < vocab_size and not processor.is_unknown(token_id)]
            parts.append(processor.decode(pieces))
    return "".join(parts)


def continuation_text(decode: Callable[[list[int]], str], prompt: list[int], token_ids: list[int]) -> str:
    """Returns the text that the tokens add to the prompt's."""
    whole_text = decode(prompt + token_ids)
    shared = commonprefix([decode(prompt), whole_text])  # noqa: RUF071  (these are texts, not paths)
    return whole_text[len(shared) :]


def make_answer(token_ids: list[int], job: dict[str, Any], decode: Callable[[list[int]], str]) -> dict[str, Any]:
    """Returns an answer's "token_ids", "text" and "finish_reason", cut at its first end token or stop string."""
    token_ids = token_ids[: job["generate"]["max_new_tokens"]]
    for length, token_id in enumerate(token_ids, 1):
        is_end = token_id in job["end_token_ids"]
        if not is_end and not job["stop"]:
            continue
        text = decode(token_ids[: length - 1] if is_end else token_ids[:length])
        stop_offsets = [text.index(stop) for stop in job["stop"] if stop in text]
        if stop_offsets:
            text = text[: min(stop_offsets)]
        if is_end or stop_offsets:
            return {"token_ids": token_ids[:length], "text": text, "finish_reason": "stop"}
    return {"token_ids": token_ids, "text": decode(token_ids), "finish_reason": "length"}


def main() -> list[str]:
    """Loads the engine, and on rank 0 prints each prompt's answer. Returns the error messages, if any."""
    from tensorrt_llm import mpi_rank
    from tensorrt_llm.runtime import ModelRunnerCpp

    job = json.loads((HERE / "job.json").read_bytes())
    if not job["prompts"]:
        return ["job.json has no prompts. To put yours in it, export again with serve.export_answers=true."]
    decode = load_decoder(job["kept_special_tokens"])
    runner = ModelRunnerCpp.from_dir(str(HERE / "engine"), rank=mpi_rank(), **job["load"])
    if mpi_rank():
        return []  # its runner serves rank 0 until that one ends
    rows = job["prompts"]
    arguments = job["generate"]
    requests = [make_request(row["prompt_token_ids"], arguments, job["stop_words"]) for row in rows]
    request_ids = [runner.session.enqueue_request(request) for request in requests]
    failures = []
    for row, request_id in zip(rows, request_ids, strict=True):
        response = runner.session.await_responses(request_id)[-1]
        if response.has_error():
            failures.append(f"Prompt {row['index']} failed: {response.error_msg}")
            continue
        continues_text = row.pop("continues_text")  # a run's rows do not have it
        text_of = partial(continuation_text, decode, row["prompt_token_ids"] if continues_text else [])
        answer = make_answer(final_tokens(response.result, arguments["end_id"]), job, text_of)
        is_short = answer["finish_reason"] == "length" and len(answer["token_ids"]) < arguments["max_new_tokens"]
        if is_short and arguments["num_beams"] == 1:
            failures.append(f"Prompt {row['index']} was cut short, since the KV cache is too small. Free the GPU.")
            continue
        print(json.dumps(row | answer), flush=True)
    return failures


if __name__ == "__main__":
    sys.exit("\n".join(main()) or 0)
