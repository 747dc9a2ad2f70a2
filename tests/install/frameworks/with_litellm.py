import loopback  # noqa: F401, I001

import json
import os

import litellm
from pydantic import BaseModel

HELLO = [{"role": "user", "content": "Hi"}]
LONG = [{"role": "user", "content": "word " * 200}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}, **CACHED}]


class Forecast(BaseModel):
    city: str
    degrees: int


def overflows(short):
    try:
        litellm.completion(messages=LONG, **short)
    except litellm.ContextWindowExceededError:
        return True
    return False


def converse(provider):
    long = {"model": f"{provider}/mine", "api_base": os.environ["LLM_URL"]}
    short = long | {"api_base": os.environ["SHORT_LLM_URL"]}
    messages = [{"role": "user", "content": "Think: how is Oslo?", **CACHED}]
    turn = litellm.completion(messages=messages, tools=TOOLS, **long).choices[0].message
    [call] = turn.tool_calls
    result = f"7 degrees in {json.loads(call.function.arguments)['city']}"
    messages += [turn, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = litellm.completion(messages=messages, tools=TOOLS, **long)
    chunks = litellm.completion(messages=HELLO, stream=True, **long)
    typed = litellm.completion(messages=HELLO, response_format=Forecast, **long)
    models = {"short": short, "long": long}
    router = litellm.Router(
        [{"model_name": name, "litellm_params": model} for name, model in models.items()],
        context_window_fallbacks=[{"short": ["long"]}],
    )
    return {
        "answer": answer.choices[0].message.content,
        "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        "typed": json.loads(typed.choices[0].message.content),
        "overflows": overflows(short),
        "fallback": router.completion("short", LONG).choices[0].message.content,
        "responses": litellm.responses(input="Hi", **long).output_text,
    }


print(json.dumps({provider: converse(provider) for provider in ("openai", "hosted_vllm")}))
