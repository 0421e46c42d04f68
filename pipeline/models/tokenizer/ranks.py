"""GLM-4's vocabulary, which is published in tiktoken's format with remote code, as a tokenizer.json."""

from base64 import b64decode
from collections.abc import Mapping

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
    ranks = {b64decode(token, validate=True).decode("latin-1").translate(_UNPRINTABLE): int(n) for token, n in lines}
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
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    opening = [(token, special[token]) for token in _OPENING]
    tokenizer.post_processor = processors.TemplateProcessing(single=[*_OPENING, "$A"], special_tokens=opening)
    tokenizer.decoder = decoders.ByteLevel()
    return str(tokenizer.to_str())
