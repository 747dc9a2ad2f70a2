"""Hypothesis, set to try the same examples in every run, and strategies for msgspec's types."""

import os

import msgspec
from hypothesis import HealthCheck, assume, settings
from hypothesis import strategies as st
from msgspec import inspect

# For a deeper search, this multiplies the number of examples.
_DEPTH = int(os.environ.get("MSTAR_TEST_FUZZ", "1"))
_INT64 = -(2**63), 2**63 - 1
# One strategy per struct, since a struct may hold its own kind.
_STRUCTS = {}


def examples(count):
    return settings(
        max_examples=count * _DEPTH,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def plain_data(*other_leaves):
    """What JSON, YAML and msgpack can all hold."""
    numbers = st.integers(*_INT64) | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.one_of(st.none(), st.booleans(), numbers, st.text(max_size=8), *other_leaves),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3)
        ),
        max_leaves=4,
    )


def values_of(annotation):
    """Values of that type, within its constraints."""
    return _strategy(inspect.type_info(annotation))


def _strategy(kind):
    few = {"min_size": getattr(kind, "min_length", None) or 0, "max_size": 3}
    match kind:
        case inspect.StructType(cls=cls):
            return _STRUCTS.setdefault(cls, st.deferred(lambda: _struct(kind)))
        case inspect.UnionType(types=types):
            return st.one_of(*map(_strategy, types))
        case inspect.LiteralType(values=values):
            return st.sampled_from(values)
        case inspect.IntType(ge=least, le=most, lt=beyond):
            most = beyond - 1 if beyond else most
            return st.integers(_INT64[0] if least is None else least, most or _INT64[1])
        case inspect.FloatType(gt=above, ge=least, le=most):
            is_open = above is not None
            return st.floats(
                above if is_open else least, most, exclude_min=is_open, allow_nan=False
            )
        case inspect.ListType(item_type=item):
            return st.lists(_strategy(item), **few)
        case inspect.SetType(item_type=item):
            return st.sets(_strategy(item), **few)
        case inspect.FrozenSetType(item_type=item):
            return st.frozensets(_strategy(item), **few)
        case inspect.VarTupleType(item_type=item):
            return st.lists(_strategy(item), **few).map(tuple)
        case inspect.TupleType(item_types=items):
            return st.tuples(*map(_strategy, items))
        case inspect.DictType(key_type=key, value_type=value):
            return st.dictionaries(_strategy(key), _strategy(value), **few)
    return {
        inspect.AnyType: plain_data(),
        inspect.NoneType: st.none(),
        inspect.BoolType: st.booleans(),
        inspect.StrType: st.text(min_size=few["min_size"], max_size=8),
        inspect.BytesType: st.binary(max_size=8),
    }[type(kind)]


def _struct(kind):
    required = {f.name: _strategy(f.type) for f in kind.fields if f.required}
    optional = {f.name: _strategy(f.type) for f in kind.fields if not f.required}
    return st.fixed_dictionaries(required, optional=optional).map(lambda v: _build(kind.cls, v))


def _build(cls: type[msgspec.Struct], values):
    try:
        return cls(**values)
    except ValueError:
        # Its fields do not go together.
        return assume(False)
