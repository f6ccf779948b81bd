"""The base class of immutable records, and validation of untyped values against them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec.inspect import CollectionType, LiteralType, StructType, Type, UnionType

from rangeline.shared.errors import InvalidInputError, suggest_choice


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base class of settings and stored records. Subclasses repeat `frozen=True, kw_only=True`."""


def to_record[T](values: object, record: type[T], *, strict: bool = True) -> T:
    """Validate `values` and convert them to the type `record`.

    An error names the invalid key and suggests a fix. With `strict=False`, strings are coerced.
    """
    try:
        return msgspec.convert(values, record, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        path = path.strip(".`")
        problem = problem.replace("Object contains ", "").replace("Object missing", "missing")
        problem = problem.rstrip(".") + (f", at `{path}`" if path else "")
        raise InvalidInputError(
            f"{problem}. {_suggest_fix(problem, path, record)}".rstrip()
        ) from None


def apply_overrides[T](record: T, overrides: Mapping[str, Any]) -> T:
    """Return a validated copy of `record` with `overrides`, merging nested tables by key."""
    values = msgspec.to_builtins(record)
    for key, value in overrides.items():
        are_tables = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if are_tables else value
    return to_record(values, type(record))


def _suggest_fix(problem: str, path: str, record: type) -> str:
    """Return a hint for the invalid choice or unknown field at `path` in `record`, or ""."""
    error_keys = tuple(re.findall(r"[A-Za-z_]\w*", path))
    nested_types = list(_iterate_nested_types(msgspec.inspect.type_info(record)))
    if match := re.match(r"Invalid enum value '(.*?)'", problem):
        choices = [
            type_info.values
            for keys, type_info in nested_types
            if keys == error_keys and isinstance(type_info, LiteralType)
        ]
        return suggest_choice(match[1], map(str, choices[0])) if choices else ""
    if match := re.match(r"unknown field `(.*?)`", problem):
        key_paths = [keys for keys, _ in nested_types if keys]
        if tables := [".".join(keys[:-1]) for keys in key_paths if keys[-1] == match[1]]:
            return f"It belongs {f'in the table {tables[0]}' if tables[0] else 'above all tables'}."
        field_names = dict.fromkeys(keys[-1] for keys in key_paths if keys[:-1] == error_keys)
        return suggest_choice(match[1], field_names) if field_names else ""
    return ""


def _iterate_nested_types(
    type_info: Type, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Type]]:
    """Yield (key path, type) for `type_info` and every type nested in it."""
    yield keys, type_info
    match type_info:
        case StructType(fields=fields):
            for field in fields:
                yield from _iterate_nested_types(field.type, (*keys, field.encode_name))
        case UnionType(types=members):
            for member in members:
                yield from _iterate_nested_types(member, keys)
        case CollectionType(item_type=item_type):
            yield from _iterate_nested_types(item_type, keys)
