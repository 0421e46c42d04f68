"""No random model reasons or calls tools, so these tests put the real sampler behind logits that follow a script."""

import asyncio
import threading
from contextlib import closing, contextmanager
from itertools import count

import numpy as np

import pipeline
from pipeline.config.schema import PromptSettings, ServeSettings
from pipeline.models import tokenizer
from pipeline.runtime.groups import create_sequence_group
from pipeline.serve.async_engine import AsyncEngine
from pipeline.serve.openai import OpenAIFrontend
from pipeline.serve.ports import ReservedPorts
from pipeline.serve.preprocessing import RequestPreprocessor
from tests import agent, tiny


def updates(request, engine, words, script):
    """Yields a request's updates. The best token is the longest that goes on with the script, and then the end."""
    group, size = create_sequence_group(request, engine, words), engine.model.vocab_size
    spelt = [words.decode([token], skip_special=False) for token in range(size)]
    while True:
        logits = np.array([[100.0 * len(text) * script.startswith(text) for text in spelt]], np.float32)
        logits[0, tiny.EOS] += 50
        branches = group.advance(group.draw(logits[0]), logits if group.needs_logits else None, 0.0)
        if not branches:
            yield group.answer()
            return
        script = script.removeprefix(spelt[branches[0].token])
        if news := group.partial_output():
            yield news


class Engine:
    """Answers each request with the next of `scripts`, and keeps the requests."""

    def __init__(self, spec, words):
        self.spec, self.words, self.scripts, self.requests = spec, words, [], []
        self._tickets = count()

    @property
    def prompt(self):
        return self.words.decode(self.requests[-1].token_ids, skip_special=False)

    def submit(self, request, sink):
        self.requests.append(request)
        for update in updates(request, self.spec, self.words, self.scripts.pop(0) if self.scripts else ""):
            sink(update)
        return next(self._tickets)

    def cancel(self, ticket):
        pass


@contextmanager
def serving(llama, folder, new_engine=Engine, positions=2048):
    """Yields an engine, and the URL of the real endpoint before it, which runs in a thread."""
    words = [agent.tool_model(llama, folder, positions).override, f"cache_dir={folder / 'cache'}"]
    plan = pipeline.plan(
        [*words, "limits.max_seq_len=max", f"limits.max_input_len={positions - 1}", "generation.max_new_tokens=400"]
    )
    engine, settings = new_engine(plan.engine, tokenizer.from_files(plan.tokenizer_files)), ServeSettings(port=0)
    service = AsyncEngine(RequestPreprocessor(plan.engine, plan.generation, PromptSettings(), engine.words), engine, 8)
    with closing(asyncio.new_event_loop()) as loop, closing(ReservedPorts(settings, None)) as ports:
        front = OpenAIFrontend(service, settings, plan, ports, None, folder)
        url = loop.run_until_complete(front.start())["url"]
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield engine, url
        finally:
            asyncio.run_coroutine_threadsafe(front.close(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
