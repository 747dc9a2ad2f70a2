"""The names that a server answers to: the one that it is served under, and its adapters'."""

from mstar.config.strict import describe_unknown
from mstar.engine import Engine
from mstar.errors import BadRequest, NotFound


def named_adapters(engine: Engine) -> dict[str, str]:
    """Each one's source. An adapter that the weights hold has no name, and is the model itself."""
    return {adapter: source for adapter, source in engine.adapters.items() if adapter}


def require_model(engine: Engine, name: str, asked: str | None) -> None:
    if asked and asked != name and asked not in engine.adapters:
        raise NotFound(describe_unknown("model", asked, [name, *named_adapters(engine)]))


def choose_adapter(engine: Engine, name: str, asked: str | None) -> str | None:
    """The adapter that a request's `model` stands for, if any.

    A server that can only ever have one name takes any other for it. On one that loads adapters,
    an unknown name may be an adapter that is missing, and the base must not answer in its place.
    """
    if not asked or asked == name:
        return None
    if not (engine.config.allow_runtime_lora or any(engine.adapters)):
        return None
    require_model(engine, name, asked)
    return asked


def check_adapter_name(name: str, adapter: str) -> None:
    if adapter == name:
        raise BadRequest(f"{name!r} is the name of the model itself; give the adapter another")
