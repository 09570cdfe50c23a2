"""Reads TOML tables into the schema's types, naming the key and the fix for each mistake."""

import os
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from msgspec import NODEFAULT

from killcord.config import values
from killcord.config.schema import DERIVED, Config, Table
from killcord.errors import ConfigError
from killcord.text import preview

T = TypeVar("T", bound=Table)


def read_table(cls: type[T], table: object, *, source: str, folder: str, where: str = "") -> T:
    """`source` names the file or flags in errors; relative paths start at `folder`."""
    place = f"{source}: {where}" if where else source
    if not isinstance(table, Mapping):
        header = next(header for header, found in tables() if found is cls)
        raise ConfigError(f"{place} must be a table. Put its settings under a {header} line.")
    fields = settings(cls)
    for key in table:
        if key not in fields:
            raise ConfigError(f"{place}: unknown setting {key!r:.80}. {_fix_for_unknown(key, fields, where)}")
    found = {}
    for key, (attribute, kind, default) in fields.items():
        inner = f"{where}.{key}" if where else key
        if key in table:
            found[attribute] = _read(kind, table[key], source, folder, inner)
        elif default is NODEFAULT:
            raise ConfigError(f"{place}: the setting {key!r} is missing. Add it.")
        elif default and values.path in get_args(kind):
            found[attribute] = _read(kind, default, source, folder, inner)
    try:
        made = cls(**found)
        made.compare(table)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None
    return made


def settings(cls: type[Table]) -> dict[str, tuple[str, Any, object]]:
    """The attribute, type and default for each key that a person may write."""
    names, defaults = cls.__struct_fields__, cls.__struct_defaults__
    padded = (NODEFAULT,) * (len(names) - len(defaults)) + defaults
    return {
        key: (name, cls.__annotations__[name], default)
        for key, name, default in zip(cls.__struct_encode_fields__, names, padded, strict=True)
        if DERIVED not in get_args(cls.__annotations__[name])
    }


def tables(cls: type[Table] = Config, prefix: str = "") -> Iterator[tuple[str, type[Table]]]:
    """Every table below `cls`, with the line that starts it."""
    for key, (_, kind, _) in settings(cls).items():
        inner = kind if isinstance(kind, type) else get_args(kind)[0]
        if isinstance(inner, type) and issubclass(inner, Table):
            yield f"[[{prefix}{key}]]" if get_origin(kind) is tuple else f"[{prefix}{key}]", inner
            yield from tables(inner, f"{prefix}{key}.")


def _fix_for_unknown(key: str, known: Mapping[str, object], where: str) -> str:
    if key in settings(Config):
        return "It is a top-level setting: move it above the first [table] line."
    homes = [header for header, cls in tables() if key in settings(cls) and "." not in header]
    nearest = values.suggest(key, known)
    return f"It belongs under {' or '.join(homes)}. {nearest if where else ''}".strip() if homes else nearest


def _as_written(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return preview(repr(value) if isinstance(value, str | list | dict) else str(value))


def _read(kind: Any, value: Any, source: str, folder: str, where: str) -> object:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return _read(arguments[0], value, source, folder, where)
    if origin is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_read(arguments[0], item, source, folder, f"{where} #{n}") for n, item in enumerate(items, 1))
    if origin is None:
        return read_table(kind, value, source=source, folder=folder, where=where)
    try:
        if origin is dict:
            if not isinstance(value, dict):
                raise ValueError(f"is not a table. Put its entries under a [{where}] line.")
            return {key: _read(arguments[1], item, source, folder, f"{where}.{key}") for key, item in value.items()}
        if origin is Literal:
            if (word := str(value).strip().lower()) not in arguments:
                raise ValueError(f"is not a choice here. {values.suggest(word, arguments)}")
            return word
        assert origin is Annotated
        cleaned = arguments[1](value)
    except ValueError as error:
        shown = "" if values.url in arguments else f" = {_as_written(value)}"  # A URL may be a secret.
        raise ConfigError(f"{source}: {where}{shown} {error}") from None
    return (
        os.path.abspath(os.path.join(folder, os.path.expanduser(cleaned))) if arguments[1] is values.path else cleaned
    )
