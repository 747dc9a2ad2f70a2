"""The fields of OpenAI, vLLM and client frameworks that a model has no option for."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from mstar.config.strict import describe_unknown
from mstar.errors import BadRequest


class InertFields(Struct):
    """None of these can change a reply, so every route accepts them."""

    # Labels for the client's own records.
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None
    provider_specific_fields: Any = None
    # A provider's billing, storage and routing.
    service_tier: Any = None
    store: Any = None
    storage_routing: Any = None
    access_programs: Any = None
    # Ways to the same reply sooner. Prefixes are cached without being asked.
    cache_control: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None
    guided_decoding_backend: Any = None


# Each with the values that ask for nothing. A route's field or a model's option comes first.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "complexity": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "encrypted_edit_state": (),
    "frame_count": (1,),
    "frame_duration_ms": (),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "input_fidelity": (),
    "known_speaker_names": ([],),
    "known_speaker_references": ([],),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "markup": (),
    "mask": (),
    "max_thinking_tokens": (),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "moderation": (),
    "parallel_tool_calls": (True, False),
    "previous_request_id": (),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "structured_outputs": (),
    "style": (),
    "suffix": ("",),
    "svg": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}
_ADVICE = {
    "chat_template": "start the server with --chat-template",
    "function_call": "use 'tool_choice'",
    "functions": "use 'tools'",
    "mm_processor_kwargs": "send the model's options as fields of their own",
    "moderation": "this server filters no content",
    "web_search_options": "this server runs no tools itself",
}


def check_foreign_field(name: str, value: Any, known: Iterable[str]) -> None:
    """Raises unless the field asks for nothing. `known` are those that the request could have."""
    if name in InertFields.__struct_fields__:
        return
    # A form adds "[]" to the name of a list, and "[key]" to that of an object.
    if (field := name.partition("[")[0]) not in _UNSUPPORTED:
        raise BadRequest(describe_unknown("field", name, [*known, *InertFields.__struct_fields__]))
    if value not in _UNSUPPORTED[field]:
        advice = f"; {_ADVICE[field]}" if field in _ADVICE else ""
        raise BadRequest(f"this value of {field!r} is not supported{advice}")


def function_tool(tool: Any) -> Any:
    """A tool or a choice of one, as the chat template may print it. The engine checks the rest."""
    if isinstance(tool, Mapping) and (kind := tool.get("type", "function")) != "function":
        raise BadRequest(f"tools of type {kind!r:.80} are not supported; only 'function' is")
    return without_inert(tool)


def without_inert(fields: Any) -> Any:
    """A value that is no object is left alone."""
    if not isinstance(fields, Mapping):
        return fields
    return {k: v for k, v in fields.items() if k not in InertFields.__struct_fields__}
