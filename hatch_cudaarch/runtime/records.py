"""Dataclasses as the single declaration of a TOML table or a JSON object.

Each field is a key, with hyphens for underscores: `min_cuda: Version` declares "min-cuda".
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, Optional, TypeVar, get_args, get_origin, get_type_hints

from .targets import Target, Version

Record = TypeVar("Record")

# This metadata marks a field that is not a key, because whoever reads the record supplies it.
NOT_A_KEY = {"is_key": False}


class Key(NamedTuple):
    attribute: str
    value_type: Any
    """The field's type, without `Optional`."""
    may_be_none: bool
    has_default: bool


@cache
def keys_of(record_type: type) -> dict[str, Key]:
    """Return the keys that a dataclass declares, by name."""
    hints = get_type_hints(record_type, include_extras=True)
    keys = {}
    for each in fields(record_type):
        if each.metadata != NOT_A_KEY:
            hint = hints[each.name]
            may_be_none = type(None) in get_args(hint)
            has_default = each.default is not MISSING or each.default_factory is not MISSING
            value_type = get_args(hint)[0] if may_be_none else hint
            keys[each.name.replace("_", "-")] = Key(each.name, value_type, may_be_none, has_default)
    return keys


def to_json(record: Any, record_type: Optional[type] = None) -> dict[str, Any]:
    """Return a record as plain values. Pass a base class as `record_type` to keep only its keys."""
    keys = keys_of(record_type or type(record))
    return {name: _json_value(getattr(record, key.attribute)) for name, key in keys.items()}


def from_json(record_type: type[Record], entry: Any, **supplied: Any) -> Record:
    """Rebuild a record. Only an `Optional` key may be absent, so a key that is added later must be one."""
    values = {}
    for name, key in keys_of(record_type).items():  # type: ignore[arg-type]
        is_none = key.may_be_none and entry.get(name) is None
        values[key.attribute] = None if is_none else _typed_value(key.value_type, entry[name])
    return record_type(**values, **supplied)


def _json_value(value: Any) -> Any:
    if isinstance(value, (Version, Target)):
        return str(value)
    if isinstance(value, Mapping):
        return {str(name): _json_value(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_json_value(item) for item in value]
    return to_json(value) if is_dataclass(value) else value


def _typed_value(value_type: Any, value: Any) -> Any:
    container, item_types = get_origin(value_type), get_args(value_type)
    if container is Mapping:
        name_type, item_type = item_types
        return {_typed_value(name_type, name): _typed_value(item_type, item) for name, item in value.items()}
    if container is tuple:
        return tuple(_typed_value(item_types[0], item) for item in _typed_value(list, value))
    if value_type in (Version, Target):
        return value_type.parse(value)
    if type(value) is value_type:
        return value
    if isinstance(value_type, type) and is_dataclass(value_type):
        return from_json(value_type, value)
    raise TypeError(f"expected {value_type.__name__}, not {value!r:.80}")
