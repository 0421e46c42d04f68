"""A made-up tokenizer for a model with random weights, so that templating and detokenizing are timed offline."""

import json
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPACE = "Ġ"  # a space, as byte-level vocabularies spell it
_SPECIAL = ["<|user|>", "<|assistant|>"]
_TEMPLATE = "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}<|assistant|>"
TEMPLATE_TOKENS = 2  # the tokens that the template adds to a chat of one message


def write_tokenizer(folder: Path, vocab_size: int) -> list[str]:
    """Writes a byte-level BPE tokenizer of this size. Returns words that are one token each, with their space."""
    alphabet = [_SPACE, *ascii_lowercase]
    spellings = ("".join(letters) for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    words = [_SPACE + letters for letters in islice(spellings, vocab_size - len(alphabet) - len(_SPECIAL))]
    ids = {token: number for number, token in enumerate([*alphabet, *words])}
    tokenizer = Tokenizer(models.BPE(ids, merges=[(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return [word.replace(_SPACE, " ") for word in words]
