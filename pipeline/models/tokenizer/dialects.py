"""Baichuan's and ChatGLM's tokenizers, which are published as SentencePiece models plus remote code."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sentencepiece import SentencePieceProcessor

from pipeline.errors import Refused
from pipeline.models.tokenizer import NO_ARGS, Tokenizer, adds_generation_prompt, continues_final_message
from pipeline.models.tokenizer.control import is_control
from pipeline.spec.work import Chat, Message, TemplateArgs


def _token_splitter(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern whose `split` alternates between plain text and these tokens."""
    longest_first = sorted(tokens, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # (?!) never matches
    return re.compile(f"({alternatives})")


class _SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model with added tokens. Each subclass has a built-in chat format."""

    appended_tokens: tuple[str, ...] = ()  # special tokens whose ids follow those of the model's own pieces
    roles: tuple[str, ...] = ("system", "user", "assistant")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._model = SentencePieceProcessor(model_proto=files["tokenizer.model"])
        self._num_pieces = int(self._model.get_piece_size())

        control_ids = filter(self._model.is_control, range(self._num_pieces))
        self._special_ids: dict[str, int] = {self._model.id_to_piece(token_id): token_id for token_id in control_ids}
        self._special_ids |= {token: token_id for token_id, token in enumerate(self.appended_tokens, self._num_pieces)}
        self.hidden_ids = frozenset({*self._special_ids.values(), self._model.unk_id()})

        self._added_ids: dict[str, int] = self.config["added_tokens"]
        extra_ids = self._added_ids | self._special_ids
        self._tokens_by_id: dict[int, str] = {token_id: token for token, token_id in extra_ids.items()}
        self._text_splitter = _token_splitter(self._added_ids)
        self._message_splitter = _token_splitter(
            token for token, token_id in self._added_ids.items() if not is_control(token, token_id in self.hidden_ids)
        )

    def _encode_text(self, text: str, *, in_message: bool = False) -> list[int]:
        """Returns a text's ids. Each added token is one id, but inside a message a control token stays text."""
        splitter = self._message_splitter if in_message else self._text_splitter
        ids: list[int] = []
        for index, segment in enumerate(splitter.split(text)):
            if index % 2:
                ids.append(self._added_ids[segment])
            else:
                ids += self._model.encode(segment)
        return ids

    def _checked_chat(self, chat: Chat) -> Chat:
        """Returns the chat with `developer` renamed to `system`. Raises Refused for what the format cannot express."""
        if any(message.tool_calls for message in chat):
            raise Refused("This model's chat format has no tool calls. Give them as text.")
        chat = tuple(Message("system", message.content) if message.is_system else message for message in chat)
        for message in chat:
            if message.role not in self.roles:
                raise Refused(f"This model's chat format has no {message.role} role. Use {' or '.join(self.roles)}.")
        return chat

    def decode(self, token_ids: Sequence[int], *, skip_special: bool = True) -> str:
        text = ""
        pieces: list[int] = []  # the ids since the last one that SentencePiece cannot decode
        for token_id in token_ids:
            is_hidden = token_id in self.hidden_ids
            if is_hidden and skip_special:
                continue
            if token_id < self._num_pieces and not is_hidden:
                pieces.append(token_id)
            else:
                text += self._decode_pieces(pieces) + self.token(token_id)
                pieces = []
        return text + self._decode_pieces(pieces)

    def _decode_pieces(self, piece_ids: list[int]) -> str:
        return str(self._model.decode(piece_ids))

    def token(self, token_id: int) -> str:
        if token_id < self._num_pieces:
            return str(self._model.id_to_piece(token_id))
        return self._tokens_by_id.get(token_id, "")

    def special_ids(self) -> dict[str, int]:
        return self._special_ids


class BaichuanTokenizer(_SentencePieceTokenizer):
    """Baichuan's tokenizer. In a chat, one id for the role opens each turn."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        """Loads the tokenizer, which has a chat format only if the config gives both role ids."""
        super().__init__(files)
        # Only the chat models have role ids, in generation_config.json.
        self._role_ids = {role: self.config[f"{role}_token_id"] for role in ("user", "assistant")}
        self.has_chat = None not in self._role_ids.values()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids = self._encode_text(text)
        return self._with_bos_and_eos(ids) if add_special_tokens else ids

    def _with_bos_and_eos(self, ids: list[int]) -> list[int]:
        """Returns the ids between whichever of BOS and EOS the config asks for."""
        before = [self._model.bos_id()] if self.config["add_bos_token"] else []
        after = [self._model.eos_id()] if self.config["add_eos_token"] else []
        return before + ids + after

    def _encode_message(self, text: str) -> list[int]:
        """Returns a message's ids. A role's token in the text, such as <reserved_106>, is encoded letter by letter."""
        ids: list[int] = []
        for token_id in self._encode_text(text, in_message=True):
            piece = self.token(token_id)
            if token_id in self._role_ids.values() and piece.startswith("<reserved_"):
                ids += [self._character_id(character) for character in piece]
            else:
                ids.append(token_id)
        return ids

    def _character_id(self, character: str) -> int:
        """Returns the id of an ASCII character's own piece, or else of its byte."""
        token_id: int = self._model.piece_to_id(character)
        if self._model.is_unknown(token_id):
            token_id = self._model.piece_to_id(f"<0x{ord(character):02X}>")
        return token_id

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        """Returns the chat's ids, with any BOS and EOS around each message. No turn opens after the assistant's."""
        chat = self._checked_chat(chat)
        ids: list[int] = []
        for message in chat:
            if message.role != "system":
                ids.append(self._role_ids[message.role])
            ids += self._with_bos_and_eos(self._encode_message(message.content))
        if continues_final_message(args) and self.config["add_eos_token"]:
            ids.pop()
        if adds_generation_prompt(args) and chat[-1].role != "assistant":
            ids.append(self._role_ids["assistant"])
        return ids


class ChatGlm2Tokenizer(_SentencePieceTokenizer):
    """ChatGLM2's tokenizer. A chat is plain text, in numbered rounds."""

    has_chat = True
    appended_tokens: tuple[str, ...] = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
    roles: tuple[str, ...] = ("user", "assistant")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids = self._encode_text(text)
        if add_special_tokens:
            return [self._special_ids["[gMASK]"], self._special_ids["sop"], *ids]
        return ids

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        chat = self._checked_chat(chat)
        text = ""
        num_rounds = 0
        for message in chat:
            if message.role == "user":
                num_rounds += 1
                text += f"[Round {num_rounds}]\n\n问：{message.content}\n\n答："
            else:
                text += f"{message.content}\n\n"
        if chat[-1].role == "user" and not adds_generation_prompt(args):
            text = text.removesuffix("\n\n答：")
        elif continues_final_message(args):
            text = text.removesuffix("\n\n")
        return self.encode("") + self._encode_text(text, in_message=True)


class ChatGlm3Tokenizer(ChatGlm2Tokenizer):
    """ChatGLM3's tokenizer, which adds a special token for each role."""

    roles = ("system", "user", "assistant", "observation")
    appended_tokens = ChatGlm2Tokenizer.appended_tokens + tuple(f"<|{role}|>" for role in roles)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        """Loads the tokenizer, and makes the user and observation tokens end an answer."""
        super().__init__(files)
        # The model ends its turn by opening the next one.
        self.end_token_ids = (self._special_ids["<|user|>"], self._special_ids["<|observation|>"])

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        ids = self.encode("")
        for message in self._checked_chat(chat):
            ids.append(self._special_ids[f"<|{message.role}|>"])
            ids += self._model.encode("\n")
            ids += self._model.encode(message.content)
        if adds_generation_prompt(args):
            ids.append(self._special_ids["<|assistant|>"])
        return ids


DIALECTS: dict[str, type[_SentencePieceTokenizer]] = {
    "baichuan": BaichuanTokenizer,
    "chatglm2": ChatGlm2Tokenizer,
    "chatglm3": ChatGlm3Tokenizer,
}
