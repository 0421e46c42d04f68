"""The routes. As in vLLM, the API key guards only those under /v1."""

import json
import os
import pkgutil

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

import vllm
from vllm.engine import Engine


class Rejected(Exception):
    pass


class Completion:
    """One request, as a completion or as a chat."""

    def __init__(self, engine, request):
        self.engine = engine
        self.request = request
        self.is_chat = "messages" in request
        self.prompt = self._prompt()
        default = engine.defaults.get("max_new_tokens", engine.max_len) if self.is_chat else 16
        stated = request.get("max_tokens") or request.get("max_completion_tokens")
        self.max_tokens = min(stated or default, engine.max_len - len(self.prompt))
        self.num_top = (request.get("top_logprobs") or 0) if self.is_chat else request.get("logprobs")
        self.stops = request.get("stop") or []
        self.num_tokens = 0
        self._check()
        self.cached_tokens = engine.cached_tokens(self.prompt, request.get("cache_salt"))

    def _prompt(self):
        request = self.request
        if self.is_chat:
            variables = self.engine.arguments.default_chat_template_kwargs or {}
            variables = {"add_generation_prompt": True} | variables | (request.get("chat_template_kwargs") or {})
            return self.engine.tokenizer.apply_chat_template(request["messages"], return_dict=False, **variables)
        if isinstance(request["prompt"], str):
            add_special_tokens = request.get("add_special_tokens", True)
            return self.engine.tokenizer.encode(request["prompt"], add_special_tokens=add_special_tokens)
        return request["prompt"]

    def _check(self):
        request = self.request
        most_logprobs = max(self.num_top or 0, request.get("prompt_logprobs") or 0)
        if request.get("use_beam_search"):
            most_logprobs = 2 * request["n"]
        refusals = {
            "The prompt leaves no room for an answer": self.max_tokens < 1,
            "temperature must be in [0, 2]": (request.get("temperature") or 0) > 2,
            "At most 4 stop strings": len(self.stops) > 4,
            "Requested logprobs are greater than max allowed": most_logprobs > self.engine.arguments.max_logprobs,
            "Streaming is not supported with beam search": request.get("stream") and request.get("use_beam_search"),
            "`prompt_logprobs` are not available when streaming": request.get("stream")
            and request.get("prompt_logprobs"),
        }
        for message, applies in refusals.items():
            if applies:
                raise Rejected(message)

    def _text(self, token_ids):
        if not self.engine.tokenizer:
            return ""
        return self.engine.tokenizer.decode(
            token_ids, skip_special_tokens=self.request.get("skip_special_tokens", True)
        )

    def steps(self):
        """Yields the token ids so far, their text, the last position's logprobs, and any finish reason."""
        request = self.request
        if request.get("use_beam_search"):
            answer, reason = self.engine.best_beam(self.prompt, request, self.max_tokens)
            yield answer, self._text(answer), None, reason
            return
        end_ids = set(request.get("stop_token_ids") or [])
        if not request.get("ignore_eos"):
            end_ids |= self.engine.end_ids
        answer = []
        for token, logprobs in self.engine.sample(self.prompt, request, self.max_tokens):
            answer.append(token)
            text = self._text(answer)
            reason = "length" if len(answer) == self.max_tokens else None
            starts = [text.index(stop) for stop in self.stops if stop in text]
            if starts or token in end_ids:
                text = text[: min(starts, default=len(text))]
                reason = "stop"
            yield answer, text, logprobs, reason
            if reason:
                return

    def _choice(self, token_ids, text, rows, reason, field):
        choice = {"index": 0, "finish_reason": reason}
        choice |= {field: {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        if self.request.get("return_token_ids"):
            choice |= {"token_ids": token_ids, "prompt_token_ids": self.prompt}
        if self.num_top is not None and not self.is_chat:
            tops = [_top(row, token, self.num_top) for token, row in zip(token_ids, rows, strict=True)]
            choice["logprobs"] = {
                "token_logprobs": [top[token] for token, top in zip(token_ids, tops, strict=True)],
                "top_logprobs": [{self._name(token): logprob for token, logprob in top.items()} for top in tops],
            }
        return choice

    def _name(self, token):
        return f"token_id:{token}" if self.request.get("return_tokens_as_token_ids") else self._text([token])

    def _usage(self):
        usage = {"prompt_tokens": len(self.prompt), "completion_tokens": self.num_tokens}
        if self.engine.arguments.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        return usage

    def whole(self):
        steps = list(self.steps())
        answer, text, _, reason = steps[-1]
        self.num_tokens = len(answer)
        choice = self._choice(answer, text, [step[2] for step in steps], reason, "message")
        num_top = self.request.get("prompt_logprobs")
        if num_top is not None:
            rows = self.engine.logits(self.prompt).log_softmax(-1)
            tops = [_top(row, token, num_top) for row, token in zip(rows, self.prompt[1:], strict=False)]
            entries = [{token: {"logprob": logprob} for token, logprob in top.items()} for top in tops]
            choice["prompt_logprobs"] = [None, *entries]
        return {"choices": [choice], "usage": self._usage()}

    def events(self):
        sent = ""
        for answer, text, logprobs, reason in self.steps():
            self.num_tokens = len(answer)
            choice = self._choice(answer[-1:], text[len(sent) :], [logprobs], reason, "delta")
            sent = text
            yield f"data: {json.dumps({'choices': [choice]})}\n\n"
        if (self.request.get("stream_options") or {}).get("include_usage"):
            yield f"data: {json.dumps({'choices': [], 'usage': self._usage()})}\n\n"
        yield "data: [DONE]\n\n"


def _top(logprobs, token, count):
    return {each: float(logprobs[each]) for each in (token, *logprobs.topk(count).indices.tolist())}


def serve(arguments):
    engine = Engine(arguments)
    names = arguments.served_model_name or [arguments.model]

    def guarded(endpoint):
        async def check(request):
            key = os.environ.get("VLLM_API_KEY")
            if key and request.headers.get("authorization") != f"Bearer {key}":
                return JSONResponse({"error": "Unauthorized"}, 401)
            return await endpoint(request)

        return check

    async def complete(request):
        body = await request.json()
        if body.get("model") not in (None, *names):
            return JSONResponse({"error": {"message": f"The model `{body['model']}` does not exist."}}, 404)
        try:
            completion = Completion(engine, body)
        except Rejected as error:
            refusal = {"error": {"message": str(error), "code": 400}}
            if body.get("stream") and "max allowed" in str(error):  # the engine checks that, once the stream has begun
                return PlainTextResponse(f"data: {json.dumps(refusal)}\n\ndata: [DONE]\n\n")
            return JSONResponse(refusal, 400)
        if body.get("stream"):
            return StreamingResponse(completion.events(), media_type="text/event-stream")
        return JSONResponse(await run_in_threadpool(completion.whole))

    async def models(_request):
        cards = [{"id": name, "owned_by": "vllm", "max_model_len": engine.max_len} for name in names]
        return JSONResponse({"data": cards})

    def metrics(_request):
        labels = f'block_size="128",kv_cache_size_tokens="{engine.kv_cache_tokens}"'
        return PlainTextResponse(f"vllm:cache_config_info{{{labels}}} 1.0\n")

    routes = [
        Route("/health", lambda _request: PlainTextResponse("")),
        Route("/version", lambda _request: JSONResponse({"version": vllm.__version__})),
        Route("/metrics", metrics),
        Route("/v1/models", guarded(models)),
        Route("/v1/completions", guarded(complete), methods=["POST"]),
        Route("/v1/chat/completions", guarded(complete), methods=["POST"]),
        Route("/invocations", complete, methods=["POST"]),
    ]
    middleware = [Middleware(pkgutil.resolve_name(name)) for name in arguments.middleware]
    uvicorn.run(Starlette(routes=routes, middleware=middleware), host=arguments.host, port=arguments.port)
