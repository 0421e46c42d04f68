"""The model, the sampler and the beam search."""

import json
import threading
from pathlib import Path

import torch
import transformers
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

BLOCK_SIZE = 128
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Engine:
    def __init__(self, arguments):
        self.arguments = arguments
        folder = Path(arguments.model)
        dtype = getattr(torch, "bfloat16" if arguments.dtype == "auto" else arguments.dtype)
        config = transformers.AutoConfig.from_pretrained(folder)
        loader = transformers.AutoModelForCausalLM
        if "ForConditionalGeneration" in str(config.architectures):
            loader = transformers.AutoModelForImageTextToText
        if arguments.load_format == "dummy":
            self.model = loader.from_config(config, dtype=dtype).eval()
        else:
            self.model = loader.from_pretrained(folder, dtype=dtype).eval()
        self.config = config.get_text_config()
        self.max_len = arguments.max_model_len or self.config.max_position_embeddings

        self.tokenizer = None
        self.end_ids = set()
        if not arguments.skip_tokenizer_init:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer or folder)
            self.end_ids = {self.tokenizer.eos_token_id}

        file = folder / "generation_config.json"
        published = json.loads(file.read_text()) if file.exists() else {}
        more_end_ids = published.get("eos_token_id") or []
        self.end_ids.update([more_end_ids] if isinstance(more_end_ids, int) else more_end_ids)
        self.defaults = dict(_SAMPLING_DEFAULTS)
        if arguments.generation_config == "auto":
            self.defaults |= published
        self.defaults |= arguments.override_generation_config or {}

        self._lock = threading.Lock()
        self._cached_blocks = set()

    @property
    def kv_cache_tokens(self):
        config = self.config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        kv_heads = max(1, kv_heads // (self.arguments.tensor_parallel_size or 1))
        layers = -(-config.num_hidden_layers // (self.arguments.pipeline_parallel_size or 1))
        block_bytes = BLOCK_SIZE * 2 * layers * kv_heads * head_size * self.model.dtype.itemsize
        return (self.arguments.kv_cache_memory_bytes or 2**30) // block_bytes * BLOCK_SIZE

    def cached_tokens(self, prompt, salt):
        """Counts the prompt's whole blocks that an earlier prompt with this salt began with, and caches them all."""
        if self.arguments.enable_prefix_caching is False:
            return 0
        blocks = {(salt, tuple(prompt[:end])) for end in range(BLOCK_SIZE, len(prompt), BLOCK_SIZE)}
        hits = len(blocks & self._cached_blocks)
        self._cached_blocks |= blocks
        return hits * BLOCK_SIZE

    def logits(self, token_ids):
        with self._lock, torch.no_grad():
            return self.model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].float()

    def sample(self, prompt, request, max_tokens):
        """Yields each token, and the raw logprobs of its position."""
        settings = self.defaults | {name: value for name, value in request.items() if value is not None}
        generator = torch.Generator().manual_seed(settings.get("seed", torch.seed() % 2**31))
        matcher = self._matcher(request)
        answer = []
        while len(answer) < max_tokens:
            logits = self.logits(prompt + answer)[-1]
            scores = _edited(logits.clone(), prompt, answer, settings)
            if matcher:
                allowed = torch.tensor(list(matcher.compute_logit_bias()[: len(scores)])) > 0
                scores[~allowed] = -torch.inf
            token = _choose(scores, settings, generator)
            if matcher:
                matcher.consume_token(token)
            answer.append(token)
            yield token, logits.log_softmax(-1)

    def _matcher(self, request):
        wanted = request.get("structured_outputs") or {}
        schema = wanted.get("json") or (request.get("response_format") or {}).get("json_schema", {}).get("schema")
        grammar = wanted.get("grammar")
        if schema:
            is_flexible = not (self.arguments.structured_outputs_config or {}).get("disable_any_whitespace")
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": is_flexible})
        return grammar and LLMatcher(from_tokenizer(self.tokenizer, self.config.vocab_size), grammar)

    def best_beam(self, prompt, request, max_tokens):
        """Returns the best answer. As in vLLM, the length penalty counts the prompt, and one token ends a beam."""
        width = request["n"]
        end_id = None if request.get("ignore_eos") else self.tokenizer.eos_token_id
        beams = [(0.0, [])]
        ended = []
        for _ in range(max_tokens):
            candidates = []
            for total, answer in beams:
                top = self.logits(prompt + answer)[-1].log_softmax(-1).topk(2 * width)
                for logprob, token in zip(top.values.tolist(), top.indices.tolist(), strict=True):
                    (ended if token == end_id else candidates).append((total + logprob, [*answer, token]))
            beams = sorted(candidates, reverse=True)[:width]

        def score(beam):
            length = len(prompt) + len(beam[1]) - (beam[1][-1] == end_id)
            return beam[0] / length ** request.get("length_penalty", 1.0)

        answer = max(ended + beams, key=score)[1]
        if answer[-1] != end_id:
            return answer, "length"
        return (answer if request.get("include_stop_str_in_output") else answer[:-1]), "stop"


def _edited(scores, prompt, answer, settings):
    seen = list({*prompt, *answer})
    penalty = settings["repetition_penalty"]
    for token, bias in settings.get("logit_bias", {}).items():
        scores[int(token)] += bias
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    for token in set(answer):
        scores[token] -= settings.get("presence_penalty", 0) + answer.count(token) * settings.get(
            "frequency_penalty", 0
        )
    if len(answer) < settings.get("min_tokens", 0):
        scores[settings.get("stop_token_ids", [])] = -torch.inf
    if "allowed_token_ids" in settings:
        scores[~torch.isin(torch.arange(len(scores)), torch.tensor(settings["allowed_token_ids"]))] = -torch.inf
    return scores


def _choose(scores, settings, generator):
    if not settings["temperature"]:
        return int(scores.argmax())
    chances, tokens = (scores / settings["temperature"]).softmax(-1).sort(descending=True)
    chances[chances < settings["min_p"] * chances[0]] = 0
    if settings["top_k"] > 0:
        chances[settings["top_k"] :] = 0
    chances /= chances.sum()
    chances[chances.cumsum(0) - chances >= settings["top_p"]] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])
