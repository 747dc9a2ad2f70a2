"""The variables that a request's options give to the chat template."""

import difflib
from collections.abc import Mapping
from typing import Any

from mstar.errors import BadRequest
from mstar.processing.chat_template import is_reserved
from mstar.processing.tokenizer import Tokenizer
from mstar.protocol import GenerateRequest

# The options that only a chat template can honour, with the values that ask nothing of it.
_IDLE: dict[str, tuple[Any, ...]] = {
    "chat_template_kwargs": ({},),
    "enable_thinking": (),
    "reasoning_effort": (),
    "add_generation_prompt": (False,),
    "continue_final_message": (False,),
}
# Qwen's name for the switch, and DeepSeek's.
_SWITCHES = ("enable_thinking", "thinking")
# Nearer than any two variables of published templates are to each other.
_MISSPELT = 0.88


def template_variables(options: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """A keyword that the template never reads cannot matter, unless it is a misspelling."""
    given = options.get("chat_template_kwargs") or {}
    variables = {name: value for name, value in given.items() if value is not None}
    for name in variables:
        if is_reserved(name) or name in tokenizer.special_tokens:
            raise BadRequest(f"chat_template_kwargs may not set {name!r}")
        read = tokenizer.template_names
        if name not in read and (near := difflib.get_close_matches(name, read, 1, _MISSPELT)):
            raise BadRequest(f"the chat template does not read {name!r}; did you mean {near[0]!r}?")
    if effort := options.get("reasoning_effort"):
        variables["reasoning_effort"] = effort
    if (thinks := asks_to_think(options)) is not None:
        variables |= dict.fromkeys(_SWITCHES, thinks)
    continues = bool(options.get("continue_final_message"))
    adds = options.get("add_generation_prompt")
    if continues and adds:
        raise BadRequest("continue_final_message and add_generation_prompt cannot both be true")
    escaped: dict[str, Any] = tokenizer.escape(variables)
    return escaped | {
        "add_generation_prompt": not continues if adds is None else adds,
        "continue_final_message": continues,
    }


def refuse_template_options(request: GenerateRequest) -> None:
    """For a raw prompt. A frontend that applied the template itself may still forbid reasoning."""
    idle = _IDLE if request.detokenize else _IDLE | {"reasoning_effort": ("none",)}
    for name, values in idle.items():
        if request.options.get(name) not in (None, *values):
            raise BadRequest(f"{name} is for the chat template, which a raw prompt skips")


def asks_to_think(options: Mapping[str, Any]) -> bool | None:
    """None leaves it to the chat template. As in vLLM, the switch counts before the effort."""
    given = options.get("chat_template_kwargs") or {}
    switches = [options.get("enable_thinking"), *map(given.get, _SWITCHES)]
    if not all(isinstance(switch, bool | None) for switch in switches):
        raise BadRequest("enable_thinking and thinking must be true or false")
    if True in switches and False in switches:
        raise BadRequest("enable_thinking and chat_template_kwargs disagree")
    if True in switches or False in switches:
        return True in switches
    effort = options.get("reasoning_effort") or given.get("reasoning_effort")
    return None if effort is None else effort != "none"
