"""Vocabularies in tiktoken's form, such as GLM-4's, which is published with remote code, as a tokenizer.json."""

from base64 import b64decode
from collections.abc import Mapping, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_OPENING = ("[gMASK]", "<sop>")
# A byte-level vocabulary spells the bytes that do not print with the characters from 256 on.
_UNPRINTABLE = {byte: 256 + index for index, byte in enumerate([*range(33), *range(127, 161), 173])}


def glm4_tokenizer(vocabulary: bytes, special: Mapping[str, int]) -> str:
    """Each line of `vocabulary` has a token in base64, and its rank. Raises ValueError if not."""
    if missing := [token for token in _OPENING if token not in special]:
        raise ValueError(f"tokenizer_config.json does not list {missing[0]}")
    lines = [line.split() for line in vocabulary.splitlines() if line]
    return from_ranks({b64decode(token, validate=True): int(n) for token, n in lines}, special, _WORDS, _OPENING)


def from_ranks(ids: Mapping[bytes, int], special: Mapping[str, int], pattern: str, opening: Sequence[str]) -> str:
    """tiktoken joins any two neighbours that make a token, that of the lowest id first."""
    ranks = {token.decode("latin-1").translate(_UNPRINTABLE): rank for token, rank in ids.items()}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks | dict(special), merges, ignore_merges=True))
    tokenizer.add_special_tokens(list(special))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    named = [(token, special[token]) for token in opening]
    tokenizer.post_processor = processors.TemplateProcessing(single=[*opening, "$A"], special_tokens=named)
    tokenizer.decoder = decoders.ByteLevel()
    return str(tokenizer.to_str())
