"""The text whose perplexity is measured, and the windows that it and the tasks are scored in."""

from pipeline.config.compose import Config
from pipeline.errors import Refused
from pipeline.models.resolve import UNAVAILABLE, Model
from pipeline.planning.checks.lengths import check_fits
from pipeline.planning.rules import check_scoring
from pipeline.spec.artifacts import RANDOM_WEIGHTS, EngineSpec
from pipeline.spec.evaluation import Perplexity
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.text import GIB, plain_text, size

MAX_TEXT_BYTES = GIB
_WINDOW = 2048


def scoring_window(config: Config, model: Model, engine: EngineSpec, key: str) -> int:
    """Having checked that the engine can score text at all. `key` is the setting that asks it to."""
    if model.weights == RANDOM_WEIGHTS:
        raise Refused(f"{key} scores text, which means nothing with random weights. Drop it, or model.weights=random.")
    if not model.tokenizer and model.weights != UNAVAILABLE:
        raise Refused(f"{key} scores text, and the engine has no tokenizer. Give one as model.tokenizer.")
    check_scoring(2, engine)  # a window is held to the longest prompt below
    window, limits = config.settings.evaluate.window, engine.limits
    if window == "auto":
        return min(_WINDOW, limits.max_seq_len, limits.max_input_len + 1)
    # A window's last token is scored, but never read.
    check_fits(config, engine, config.cite("evaluate.window"), "evaluate.window", window - 1, window)
    return window


def plan_perplexity(config: Config, model: Model, engine: EngineSpec) -> Perplexity | None:
    settings = config.settings.evaluate
    if not settings.text:
        return None
    path = absolute(settings.text)
    try:
        if path.exists() and not path.is_file():  # a pipe could be read only once
            raise ValueError("is not a plain file. Save the text in one")
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"is larger than the limit of {size(MAX_TEXT_BYTES)}. Give a part of it")
        text = plain_text(path.read_bytes())
        if not text or text.isspace():
            raise ValueError("holds no text. Give a file that does")
    except OSError as error:
        raise Refused(f"{config.cite('evaluate.text')} cannot be read: {error.strerror}. Give a file's path.") from None
    except ValueError as error:
        raise Refused(f"{config.cite('evaluate.text')} {error}.") from None

    window = scoring_window(config, model, engine, "evaluate.text")
    stride = window - 1 if settings.stride == "auto" else settings.stride
    if stride > window:
        raise Refused(
            f"{config.cite('evaluate.stride')} exceeds the window of {window:,} tokens, so text would be left out. "
            f"Try evaluate.stride={window // 2}."
        )
    return Perplexity(str(path), digest_of(text), window, stride)
