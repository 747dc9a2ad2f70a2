"""The one translation from a client's fields to a model's options, for every frontend."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from mstar.api.fields import Json, given_fields
from mstar.api.foreign_fields import check_foreign_field, function_tool
from mstar.config.strict import convert
from mstar.errors import BadRequest
from mstar.graph import Model

S = TypeVar("S", bound=Struct)
_Limit = Annotated[int, Meta(ge=1)]


class TokenLimits(Struct):
    """All but the last are other names for the option `max_output_tokens`."""

    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    max_new_tokens: _Limit | None = None
    # Load generators send it beside ignore_eos, also to models that lack the option.
    min_tokens: Annotated[int, Meta(ge=0)] = 0


def parse_request(
    model: Model, data: Any, route: type[S], *, from_text: bool = False
) -> tuple[S, Json]:
    """The route's own fields, and the model's options. A name that both have is the route's."""
    fields = given_fields(data)
    own = {name: fields.pop(name) for name in route.__struct_fields__ if name in fields}
    options = parse_options(model, fields, route.__struct_fields__)
    return convert(own, route, BadRequest, from_text=from_text, words=True), options


def parse_options(model: Model, fields: Json, route_fields: tuple[str, ...] = ()) -> Json:
    """Resolves aliases and refuses what the model lacks. The engine checks the values."""
    known = model.options_type.__struct_fields__
    aliases = TokenLimits.__struct_fields__ if "max_output_tokens" in known else ()
    options, limits = {}, {}
    for name, value in fields.items():
        if name in known:
            options[name] = value
        elif name in aliases:
            limits[name] = value
        else:
            check_foreign_field(name, value, route_fields + known + aliases)
    if isinstance(tools := options.get("tools"), list):
        options["tools"] = [function_tool(tool) for tool in tools]
    if "tool_choice" in options:
        options["tool_choice"] = function_tool(options["tool_choice"])
    if limits:
        _apply_limits(options, limits)
    return options


def set_option(options: Json, name: str, value: Any, source: str) -> None:
    """For a field, named by `source`, that stands for an option."""
    if options.setdefault(name, value) != value:
        raise BadRequest(f"{source} and {name} disagree")


def _apply_limits(options: Json, limits: Json) -> None:
    least = convert(limits, TokenLimits, BadRequest).min_tokens
    limits.pop("min_tokens", None)
    for limit in limits.values():
        set_option(options, "max_output_tokens", limit, ", ".join(limits))
    # min_tokens is accepted where the other fields already see to it.
    limit, stops = options.get("max_output_tokens"), options.get("stop")
    endless = options.get("ignore_eos") and not (stops or options.get("stop_token_ids"))
    if least and not (endless and isinstance(limit, int) and least <= limit):
        raise BadRequest("min_tokens needs ignore_eos, no stops, and a max_tokens at least as high")
