"""`POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pipeline.errors import Failed
from pipeline.models.tokenizer.templates import DEFAULT
from pipeline.serve.openai.body_reader import LARGE_BODY_BYTES
from pipeline.serve.openai.errors import json_response
from pipeline.serve.openai.protocol import RequestBody
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.tokenizer_process import tokenize_text
from pipeline.system.processes import SubprocessCall

_CHILD_FUNCTION = "pipeline.serve.tokenizer_process:tokenize_in_child"


class TokenizeBody(RequestBody, kw_only=True):
    """The body of a /tokenize request."""

    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(RequestBody, kw_only=True):
    """The body of a /detokenize request."""

    tokens: list[int]


class TokenizerRoutes:
    """Answers the routes that need only the tokenizer. `tokenize` and `detokenize` block, so they run in a thread."""

    def __init__(self, preprocessor: RequestPreprocessor, tokenizer_files: Mapping[str, bytes], log_dir: Path) -> None:
        self._preprocessor = preprocessor
        self._tokenizer = preprocessor.tokenizer
        self._tokenizer_files = dict(tokenizer_files)
        self._log_file = log_dir / "tokenizer.log"

    def tokenize(self, body: TokenizeBody) -> Response:
        """Returns the response with the text's token ids as `tokens`, and their `count`.

        A large text is tokenized in a child process, and a 500 is raised if the child fails. Tokenizing takes 400 times
        the text's size in memory, and freeing so much would stall this process.
        """
        if len(body.prompt.encode()) < LARGE_BODY_BYTES:
            return json_response(tokenize_text(self._tokenizer, body.prompt, body.add_special_tokens))

        arguments = (self._tokenizer_files, body.prompt, body.add_special_tokens)
        try:
            with SubprocessCall(_CHILD_FUNCTION, arguments, name="The tokenizer", log=self._log_file, env={}) as child:
                return json_response(msgspec.Raw(child.recv()))
        except Failed:
            raise HTTPException(500, "The tokenizer failed, or ran out of memory. Send a shorter text.") from None

    def detokenize(self, body: DetokenizeBody) -> Response:
        """Returns the response with the text as `prompt`. Raises BadRequest if an id is outside the vocabulary."""
        self._preprocessor.check_token_ids(body.tokens)
        return json_response({"prompt": self._tokenizer.decode(body.tokens)})

    def describe_tokenizer(self) -> Response:
        """Returns the response with `bos_token`, `eos_token` and `chat_template`, which lm-eval reads."""
        template = self._tokenizer.templates.get(DEFAULT)
        return json_response(
            {
                "bos_token": self._tokenizer.config.get("bos_token"),
                "eos_token": self._tokenizer.config.get("eos_token"),
                "chat_template": template.source if template else None,
            }
        )
