"""Stand-ins for trtllm-serve and vLLM. Each takes only its upstream's fields, and computes with transformers."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
import torch
import transformers

from tests import tiny

# From the two projects' request classes. vLLM ignores any other field, and trtllm-serve refuses it.
_BOTH = {
    *("model", "prompt", "messages", "max_tokens", "stop", "stream", "stream_options", "n", "echo", "logprobs"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "use_beam_search", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "length_penalty"),
    *("skip_special_tokens", "response_format", "chat_template_kwargs"),
}
FIELDS = {"tensorrt_llm": {*_BOTH, "best_of", "detokenize"}, "vllm": {*_BOTH, "return_token_ids"}}


@dataclass
class Other:
    owner: str
    model: tiny.Tiny
    max_model_len: int = 1024
    max_tokens: int = 1024  # a cap of the operator's
    default_max_tokens: int = 1024  # and one only for a request that has none
    default_penalty: float = 1.0  # as from generation_config.json
    end_token: int = tiny.EOS
    default_temperature: float = 0.0
    system: str | None = None  # as a template adds it to a chat that has none
    forced_penalty: float | None = None
    template: str | None = None
    names: tuple = ("served",)
    key: str | None = None
    tokens_per_event: int = 1
    appended: str = ""  # to each answer
    bodies: list = field(default_factory=list)
    url: str = ""

    def __post_init__(self):
        self.words = transformers.AutoTokenizer.from_pretrained(self.model.path)
        self.computing = threading.Lock()

    def cards(self):
        limit = {"max_model_len": self.max_model_len} if self.owner == "vllm" else {}
        return {"data": [{"id": name, "owned_by": self.owner} | limit for name in self.names]}

    def prompt_ids(self, body):
        if "messages" not in body:
            return body["prompt"] if isinstance(body["prompt"], list) else self.words.encode(body["prompt"])
        how = {"chat_template": self.template, "add_generation_prompt": True, **body.get("chat_template_kwargs", {})}
        messages = body["messages"]
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        text = self.words.apply_chat_template(messages, tokenize=False, **how)
        return self.words.encode(text, add_special_tokens=False)

    def answer(self, body):
        self.bodies.append(body)
        if extra := body.keys() - FIELDS[self.owner]:
            raise ValueError(f"Extra inputs are not permitted: {extra}")
        if body.get("logprobs") and self.owner != "vllm":
            raise ValueError("logprobs is not supported")
        if len(body.get("stop", ())) > 4 and self.owner == "vllm":
            raise ValueError("1 validation error: {'type': 'too_long', 'loc': ('body', 'stop', 'list[str]')}")
        ids, choice = self.prompt_ids(body), {}
        max_tokens = body.get("max_tokens", min(self.default_max_tokens, self.max_model_len - len(ids)))
        if len(ids) + max_tokens > self.max_model_len:
            raise ValueError(f"This model's maximum context length is {self.max_model_len} tokens")
        if body.get("echo"):
            return {"choices": [{"text": "", "logprobs": self.scores(ids, body["logprobs"])}]}
        how = {"repetition_penalty": self.forced_penalty or body.get("repetition_penalty", self.default_penalty)}
        how |= {"eos_token_id": tiny.VOCAB if body.get("ignore_eos") else self.end_token}
        if biases := body.get("logit_bias"):
            how["sequence_bias"] = {(int(token),): bias for token, bias in biases.items()}
        how |= {"num_beams": body.get("best_of", body.get("n"))} if body.get("use_beam_search") else {}
        if temperature := body.get("temperature", self.default_temperature):
            torch.manual_seed(body.get("seed", len(self.bodies)))
            how |= {"do_sample": True, "temperature": float(temperature), "top_k": 0}
        given = torch.tensor([ids])
        how |= {"attention_mask": torch.ones_like(given), "max_new_tokens": min(max_tokens, self.max_tokens)}
        made = self.model.model.generate(given, **how)[0, len(ids) :].tolist()
        text = self.words.decode(made, skip_special_tokens=True) + self.appended
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice["finish_reason"] = "stop" if made[-1] == how["eos_token_id"] else "length"
        whole = {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": len(made)}}
        if body.get("detokenize") is False:
            choice |= {"text": "", "token_ids": made}
        if body.get("return_token_ids"):
            choice["token_ids"] = made
            (whole if "messages" in body else choice)["prompt_token_ids"] = ids
        return whole

    def scores(self, ids, alternatives):
        with torch.no_grad():
            rows = self.model.model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
        own = [row[token].item() for row, token in zip(rows, ids[1:], strict=True)]
        top = [{str(token): row[token].item() for token in row.topk(alternatives).indices.tolist()} for row in rows]
        return {"token_logprobs": [None, *own], "top_logprobs": [None, *top]}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def do_GET(self):
        other, offered = self.server.other, self.headers["Authorization"]
        if self.path == "/moved/v1/models":
            self.send_response(307)
            self.send_header("Location", "/v1/models")
            self.end_headers()
        elif self.path != "/v1/models":
            self.send(200, b"<html>Sign in</html>")
        elif other.key and offered != f"Bearer {other.key}":
            self.send(401, {"error": {"message": f"Incorrect API key provided: {str(offered).split()[-1]}"}})
        else:
            self.send(200, other.cards())

    def do_POST(self):
        other, body = self.server.other, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            with other.computing:
                whole = other.answer(body)
        except ValueError as error:
            said = {"message": str(error), "code": 400}
            return self.send(400, {"error": said} if other.owner == "vllm" else said)
        if not body.get("stream"):
            return self.send(200, whole)
        events = [{"choices": [{"text": "a"}]}] * (whole["usage"]["completion_tokens"] // other.tokens_per_event)
        events[-1:] = [{"choices": [{"text": "a", "finish_reason": whole["choices"][0]["finish_reason"]}]}]
        lines = [*map(json.dumps, events), json.dumps(whole | {"choices": []}), "[DONE]"]
        return self.send(200, "".join(f"data: {line}\n\n" for line in lines).encode())


class _Relay(_Handler):
    """Stands before our own server, and edits its model card and its answers."""

    def do_GET(self):
        cards = requests.get(self.server.root + self.path, timeout=300).json()
        self.send(200, {"data": [self.server.edit_card(card) for card in cards["data"]]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with requests.post(self.server.root + self.path, json=body, stream=True, timeout=300) as answer:
            if not body.get("stream"):
                return self.send(answer.status_code, self.server.edit_answer(body, answer.json()))
            self.send(answer.status_code, b"")
            with suppress(ConnectionError):  # the client has heard enough
                self.wfile.writelines(answer.iter_content(None))
        return None


class _Fixed(_Handler):
    """Gives one answer to everything, and counts nothing."""

    def do_GET(self):
        self.send(200, {"data": [{"id": "fixed"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send(200, {"choices": [{"text": "Yes.", "message": {"content": "Yes."}, "finish_reason": "stop"}]})


@contextmanager
def _listening(handler, **attributes):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def running(*arguments, **settings):
    other = Other(*arguments, **settings)
    with _listening(_Handler, other=other) as other.url:
        yield other


def fixed():
    return _listening(_Fixed)


def relayed(server, edit_card=lambda card: card, edit_answer=lambda body, answer: answer):
    return _listening(_Relay, root=server.root, edit_card=edit_card, edit_answer=edit_answer)


def as_vllm(card):
    """States no engine, so that only the answers can tell."""
    return {"id": card["id"], "owned_by": "vllm", "max_model_len": card["max_model_len"]}
