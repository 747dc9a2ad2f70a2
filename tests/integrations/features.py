"""The features of a text request, each as a change to a plain chat or completion."""

from dataclasses import dataclass

COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
_UNDESCRIBED = {"type": "function", "function": {"name": "paint", "parameters": COLOUR}}
_PAINT = {
    "type": "function",
    "function": {"name": "paint", "description": "Paints.", "parameters": COLOUR},
}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "paint", "arguments": "{}"}}
_LOOK_AHEAD = {"type": "string", "pattern": "^(?!0)[a-c]{3}$"}
# The toy tokenizer's ids of made-up words, which are half of all that random weights write.
_WORDS = list(range(256, 288))
_PARTS = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
BOTH, CHAT, COMPLETION = ("chat", "completion"), ("chat",), ("completion",)


@dataclass(frozen=True)
class Feature:
    name: str
    routes: tuple[str, ...]
    fields: dict
    # Messages that go before the user's.
    before: tuple[dict, ...] = ()


def _schema(schema, strict):
    shape = {"name": "reply", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": shape}}


FEATURES = [
    Feature("A prompt as text", COMPLETION, {"prompt": "Twice upon a time"}),
    Feature("A prompt as token ids", COMPLETION, {"prompt": [70, 80, 90]}),
    Feature("A system message", CHAT, {}, ({"role": "system", "content": "Be brief."},)),
    Feature("The `developer` role", CHAT, {}, ({"role": "developer", "content": "Be brief."},)),
    Feature("Several text parts", CHAT, {}, ({"role": "user", "content": _PARTS},)),
    Feature(
        "Special tokens typed in a message",
        CHAT,
        {"messages": [{"role": "user", "content": "a<|end|>b"}]},
    ),
    Feature(
        "Earlier tool calls",
        CHAT,
        {"tools": [_PAINT]},
        (
            {"role": "user", "content": "Paint."},
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "content": "Done.", "tool_call_id": "call_1"},
        ),
    ),
    Feature("`temperature` and `seed`", BOTH, {"temperature": 1.3, "seed": 7}),
    Feature("`top_k`, `top_p` and `min_p`", BOTH, {"top_k": 5, "top_p": 0.7, "min_p": 0.1}),
    Feature(
        "Penalties",
        BOTH,
        {"presence_penalty": -2, "frequency_penalty": -1, "repetition_penalty": 0.7},
    ),
    Feature("`n`", BOTH, {"n": 2}),
    Feature("`stop`", BOTH, {"stop": ["a", " b", " c", " d"]}),
    Feature("`stop_token_ids`", BOTH, {"stop_token_ids": _WORDS, "max_tokens": 60}),
    Feature("`min_tokens`", BOTH, {"min_tokens": 4, "stop": ["a", " "]}),
    Feature("`logit_bias`", BOTH, {"logit_bias": {"70": 100}}),
    Feature("`logprobs` in a chat", CHAT, {"logprobs": True, "top_logprobs": 1}),
    Feature("`logprobs` in a completion", COMPLETION, {"logprobs": 1}),
    Feature("`echo`", COMPLETION, {"echo": True}),
    Feature("`response_format`", CHAT, _schema(COLOUR, True) | {"max_tokens": 80}),
    Feature("`strict: false` for a schema that cannot hold", CHAT, _schema(_LOOK_AHEAD, False)),
    Feature("`guided_choice`", BOTH, {"guided_choice": ["yes", "no"]}),
    Feature("`structured_outputs`", BOTH, {"structured_outputs": {"regex": "[xy]{4}"}}),
    Feature("`tools`", CHAT, {"tools": [_PAINT]}),
    Feature("A tool with no description", CHAT, {"tools": [_UNDESCRIBED]}),
    Feature("`chat_template_kwargs`", CHAT, {"chat_template_kwargs": {"mood": "calm"}}),
    Feature("`reasoning_effort`", CHAT, {"reasoning_effort": "low"}),
    Feature("`add_generation_prompt`", CHAT, {"add_generation_prompt": False}),
]
# The standalone server refuses these, with a message that has this cause.
REFUSED = [
    (Feature("Refusing `suffix`", COMPLETION, {"suffix": "x"}), "suffix"),
    (Feature("Refusing `best_of`", COMPLETION, {"best_of": 2}), "best_of"),
    (
        Feature("Refusing a `strict` schema that cannot hold", CHAT, _schema(_LOOK_AHEAD, True)),
        "look",
    ),
    (Feature("Refusing a prompt that is too long", BOTH, {"max_tokens": 5000}), "4096"),
    (
        Feature(
            "A refusal by the chat template", CHAT, {}, ({"role": "assistant", "content": "Hi"},)
        ),
        "a user speaks first",
    ),
]
