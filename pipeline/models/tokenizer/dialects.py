"""Baichuan's and ChatGLM's tokenizers, which are published as SentencePiece models plus remote code."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sentencepiece import SentencePieceProcessor

from pipeline.errors import Refused
from pipeline.models.tokenizer import NO_ARGS, Tokenizer, adds_generation_prompt, continues_final_message
from pipeline.models.tokenizer.control import is_control
from pipeline.spec.work import Chat, Message, TemplateArgs


def _splitter(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class _SentencePiece(Tokenizer):
    appended: tuple[str, ...] = ()  # special tokens numbered on from the model's own pieces
    roles: tuple[str, ...] = ("system", "user", "assistant")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self._model = SentencePieceProcessor(model_proto=files["tokenizer.model"])
        self._size = int(self._model.get_piece_size())
        self._special = {self._model.id_to_piece(i): i for i in range(self._size) if self._model.is_control(i)}
        self._special |= {token: self._size + i for i, token in enumerate(self.appended)}
        self.hidden_ids = frozenset({*self._special.values(), self._model.unk_id()})
        self._added: dict[str, int] = self.config["added_tokens"]
        self._names = {token_id: token for token, token_id in (self._added | self._special).items()}
        self._splitter = _splitter(self._added)
        ordinary = [token for token, index in self._added.items() if not is_control(token, index in self.hidden_ids)]
        self._message_splitter = _splitter(ordinary)

    def _pieces(self, text: str, *, in_message: bool = False) -> list[int]:
        """Added tokens stay whole, and the text between them is encoded on its own. A message has no control token."""
        splitter = self._message_splitter if in_message else self._splitter
        ids: list[int] = []
        for index, segment in enumerate(splitter.split(text)):
            ids += [self._added[segment]] if index % 2 else self._model.encode(segment)
        return ids

    def _in_own_roles(self, chat: Chat) -> Chat:
        if any(message.tool_calls for message in chat):
            raise Refused("This model's chat format has no tool calls. Give them as text.")
        chat = tuple(Message("system", message.content) if message.is_system else message for message in chat)
        if others := [message.role for message in chat if message.role not in self.roles]:
            raise Refused(f"This model's chat format has no {others[0]} role. Use {' or '.join(self.roles)}.")
        return chat

    def decode(self, token_ids: Sequence[int], *, skip_special: bool = True) -> str:
        text, run = "", []
        for token_id in token_ids:
            if (hidden := token_id in self.hidden_ids) and skip_special:
                continue
            if token_id < self._size and not hidden:
                run.append(token_id)
            else:
                text, run = text + self._model.decode(run) + self.token(token_id), []
        return text + str(self._model.decode(run))

    def token(self, token_id: int) -> str:
        return str(self._model.id_to_piece(token_id)) if token_id < self._size else self._names.get(token_id, "")

    def special_ids(self) -> dict[str, int]:
        return self._special


class Baichuan(_SentencePiece):
    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        # Only the chat models have role ids, in generation_config.json.
        self._role_ids = {role: self.config[f"{role}_token_id"] for role in ("user", "assistant")}
        self.has_chat = None not in self._role_ids.values()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._framed(self._pieces(text)) if add_special_tokens else self._pieces(text)

    def _framed(self, ids: list[int]) -> list[int]:
        before = [self._model.bos_id()] if self.config["add_bos_token"] else []
        after = [self._model.eos_id()] if self.config["add_eos_token"] else []
        return before + ids + after

    def _message_ids(self, text: str) -> list[int]:
        """The role ids are pieces such as <reserved_106>, which SentencePiece also finds in text."""
        ids: list[int] = []
        for token_id in self._pieces(text, in_message=True):
            piece = self.token(token_id)
            if token_id in self._role_ids.values() and piece.startswith("<reserved_"):
                ids += [self._character_id(character) for character in piece]
            else:
                ids.append(token_id)
        return ids

    def _character_id(self, character: str) -> int:
        token_id: int = self._model.piece_to_id(character)
        if self._model.is_unknown(token_id):
            token_id = self._model.piece_to_id(f"<0x{ord(character):02X}>")
        return token_id

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        chat = self._in_own_roles(chat)
        ids: list[int] = []
        for message in chat:
            ids += [self._role_ids[message.role]] if message.role != "system" else []
            ids += self._framed(self._message_ids(message.content))
        if continues_final_message(args) and self.config["add_eos_token"]:
            ids.pop()
        if adds_generation_prompt(args) and chat[-1].role != "assistant":
            ids.append(self._role_ids["assistant"])
        return ids


class ChatGLM2(_SentencePiece):
    has_chat = True
    appended: tuple[str, ...] = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
    roles: tuple[str, ...] = ("user", "assistant")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return ([self._special["[gMASK]"], self._special["sop"]] if add_special_tokens else []) + self._pieces(text)

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        chat = self._in_own_roles(chat)
        text, rounds = "", 0
        for message in chat:
            if message.role == "user":
                text += f"[Round {(rounds := rounds + 1)}]\n\n问：{message.content}\n\n答："
            else:
                text += f"{message.content}\n\n"
        if chat[-1].role == "user" and not adds_generation_prompt(args):
            text = text.removesuffix("\n\n答：")
        elif continues_final_message(args):
            text = text.removesuffix("\n\n")
        return self.encode("") + self._pieces(text, in_message=True)


class ChatGLM3(ChatGLM2):
    roles = ("system", "user", "assistant", "observation")
    appended = ChatGLM2.appended + tuple(f"<|{role}|>" for role in roles)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        # It ends its turn by opening the next one.
        self.end_token_ids = (self._special["<|user|>"], self._special["<|observation|>"])

    def encode_chat(self, chat: Chat, args: TemplateArgs = NO_ARGS) -> list[int]:
        chat = self._in_own_roles(chat)
        ids = self.encode("")
        for message in chat:
            ids += [self._special[f"<|{message.role}|>"], *self._model.encode("\n")]
            ids += self._model.encode(message.content)
        if adds_generation_prompt(args):
            ids.append(self._special["<|assistant|>"])
        return ids


DIALECTS: dict[str, type[_SentencePiece]] = {"baichuan": Baichuan, "chatglm2": ChatGLM2, "chatglm3": ChatGLM3}
