"""Converts a vocabulary in tiktoken's format, such as GLM-4's or Mistral's, to a tokenizer.json."""

from base64 import b64decode
from collections.abc import Mapping, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from pipeline.models.tokenizer.spelling import UNPRINTABLE_BYTE_CHARS

_GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GLM4_PREFIX_TOKENS = ("[gMASK]", "<sop>")


def glm4_tokenizer_json(vocabulary: bytes, special_ids: Mapping[str, int]) -> str:
    """Returns GLM-4's tokenizer.json.

    Raises ValueError unless each line is a token in base64 and its rank, and `special_ids` has [gMASK] and <sop>.
    """
    for token in _GLM4_PREFIX_TOKENS:
        if token not in special_ids:
            raise ValueError(f"tokenizer_config.json does not list {token}")
    lines = [line.split() for line in vocabulary.splitlines() if line]
    ranks = {b64decode(token, validate=True): int(rank) for token, rank in lines}
    return tokenizer_json_from_ranks(ranks, special_ids, _GLM4_PATTERN, _GLM4_PREFIX_TOKENS)


def tokenizer_json_from_ranks(
    ranks: Mapping[bytes, int], special_ids: Mapping[str, int], pattern: str, prefix_tokens: Sequence[str]
) -> str:
    """Returns the tokenizer.json of a byte-level BPE that splits by `pattern`, and puts `prefix_tokens` first."""
    vocab = {token.decode("latin-1").translate(UNPRINTABLE_BYTE_CHARS): rank for token, rank in ranks.items()}
    # tiktoken joins any two neighbours that make a token, the token of the lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    tokenizer = Tokenizer(models.BPE(vocab | dict(special_ids), merges, ignore_merges=True))
    tokenizer.add_special_tokens(list(special_ids))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*prefix_tokens, "$A"], special_tokens=[(token, special_ids[token]) for token in prefix_tokens]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return str(tokenizer.to_str())
