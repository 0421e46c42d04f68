"""What 16-bit kernels cost in accuracy: the measurements behind the allowances of `evaluate` and `verify`.

python benchmarks/rounding.py EleutherAI/pythia-14m bfloat16 [hardware=cpu]
python benchmarks/rounding.py --make-wide FOLDER    # a random model with four layers of Llama 3 8B's width

The torch backend answers openings of text.txt greedily, one at a time. The `evaluate` lines hold its logits for those
answers, and transformers' in the same type, to transformers in float32. The `verify` lines take the engine's own
decoding as the record, and hold to it what an endpoint would say when it is fed those answers.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

import pipeline
from pipeline.evaluation.checks.agreement.logits import compare_positions
from pipeline.runtime.sampling import log_softmax
from pipeline.spec.work import ScoreRequest
from pipeline.verify.drift import DRIFT

TEXT = Path(__file__).with_name("text.txt")
OPENING_WORDS, NEW_TOKENS = (8, 24), 48


def make_wide(folder, tokenizer):
    """Saves a random four-layer model of Llama 3 8B's width in `folder`, with the tokenizer of that name."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    config = transformers.LlamaConfig(num_hidden_layers=4, vocab_size=len(words), **shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words.save_pretrained(folder)


def engine_logits(overrides, prompts):
    """Returns the device, the token ids of each prompt with its answer, and the engine's logits for the answers.

    The logits are keyed by how they were computed: "decode" or "prefill", and then "alone" or "in a batch".
    """
    with pipeline.load(overrides) as engine:
        rows = [engine.generate([prompt], ignore_eos=True)[0] for prompt in prompts]
        texts = [row.prompt_token_ids + row.token_ids for row in rows]

        def logits(some, *, decode):
            """Returns the logits for the answers of the texts `some`, scored together, by decode or by prefill."""
            requests = []
            for text in some:
                start = len(text) - NEW_TOKENS
                requests.append(ScoreRequest(text, start, True, start if decode else None, reuse_prefix=False))
            answers = dict(engine._ranks.answers(requests))
            return np.concatenate([answers[index].logits for index in range(len(some))])

        paths = {}
        for name, decode in (("decode", True), ("prefill", False)):
            paths[f"{name} alone"] = np.concatenate([logits([text], decode=decode) for text in texts])
            paths[f"{name} in a batch"] = logits(texts, decode=decode)
    return "cuda" if engine.plan.device.is_gpu else "cpu", texts, paths


def transformers_logits(model, dtype, device, texts):
    """Returns transformers' logits in this dtype for the answers of all the texts, as one float32 array."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)
    with torch.inference_mode():
        each = [loaded(torch.tensor([text[:-1]], device=device)).logits[0, -NEW_TOKENS:] for text in texts]
    return torch.cat(each).float().cpu().numpy()


def agreement(logits, reference):
    """Returns `top1` agreement, mean `kl` and `max_logit_error` against the reference logits."""
    agrees, kl, error = compare_positions(logits, reference)
    return {"top1": agrees.mean(), "kl": kl.mean(), "max_logit_error": error.max()}


def drift(logits, recorded, answers):
    """Returns how far the logits are from the `recorded` ones, at the tokens of the recorded answers.

    `mean_change` is in those tokens' log probabilities. `overturned` is the share of them that another token leads by
    more than float32's margin, and `largest_lead` is the largest lead.
    """
    places = np.arange(len(answers))
    change = log_softmax(logits)[places, answers] - log_softmax(recorded)[places, answers]
    leads = logits.max(axis=1) - logits[places, answers]
    overturned = leads > DRIFT["float32"].margin
    return {"mean_change": np.abs(change).mean(), "overturned": overturned.mean(), "largest_lead": leads.max()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-14m")
    parser.add_argument("dtype", nargs="?", default="bfloat16", choices=["float16", "bfloat16"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--make-wide", metavar="FOLDER", help="writes that model, with the tokenizer of `model`")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.make_wide:
        make_wide(args.make_wide, args.model)
        return

    def show(check, variant, figures):
        rounded = {name: float(f"{value:.3g}") for name, value in figures.items()}
        print(Path(args.model).name, args.dtype, check, variant, json.dumps(rounded), sep="\t", flush=True)

    lines = [line.split() for line in TEXT.read_text().splitlines() if line]
    prompts = [" ".join(line[:length]) for line in lines for length in OPENING_WORDS]
    asked = [f"model={args.model}", f"dtype={args.dtype}", "backend=torch", "prompts.chat=false", "prefix_reuse=false"]
    asked += [f"generation.max_new_tokens={NEW_TOKENS}", "limits.max_seq_len=128", "limits.max_batch_size=16"]
    with TemporaryDirectory() as folder:
        device, texts, variants = engine_logits([*asked, f"output_dir={folder}", *args.overrides], prompts)
    answers = np.concatenate([text[-NEW_TOKENS:] for text in texts])
    print(f"{len(answers)} places on {device}", flush=True)

    variants["transformers"] = transformers_logits(args.model, args.dtype, device, texts)
    exact = transformers_logits(args.model, "float32", device, texts)
    for name, logits in variants.items():
        show("evaluate", name, agreement(logits, exact))
    for name, logits in (variants | {"transformers in float32": exact}).items():
        show("verify", name, drift(logits, variants["decode alone"], answers))


if __name__ == "__main__":
    main()
