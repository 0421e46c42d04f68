"""Usage: URL. Asks through LiteLLM, within the context and beyond it, and prints what came of each as JSON."""

import json
import sys

import litellm

litellm.telemetry = False
litellm.suppress_debug_info = True


def outcome(provider, content, **more):
    messages = [{"role": "user", "content": content}]
    try:
        answer = litellm.completion(f"{provider}/llama", messages, api_base=sys.argv[1], api_key="none", **more)
    except litellm.BadRequestError as error:
        return type(error).__name__
    return answer.usage.completion_tokens


outcomes = {
    provider: {
        "short": outcome(provider, "Hello", max_tokens=4, extra_body={"min_tokens": 4}),
        "long prompt": outcome(provider, "Hello " * 20_000),
        "long answer": outcome(provider, "Hello", max_tokens=10**6),
        "other fault": outcome(provider, "Hello", top_p=7),
    }
    for provider in ("openai", "hosted_vllm")
}
print(json.dumps(outcomes))
