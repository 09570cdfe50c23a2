"""Any Python value as JSON. Values that differ must not look alike, or healthy work would look like a loop and
an approval would cover what nobody saw. Values that are alike should, so that asking again is the same request.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_LINE_BYTES = 16 << 20
_MAX_NESTING = 110  # Past the 100 that the supervisor takes, so that arguments are refused rather than cut unseen.
_BYTES_SHOWN = 64 << 10
_OBJECTS_OPENED = 4  # One inside another. Further in, an object is more likely a way into the whole program.
_OPAQUE_KEPT = 64
_ADDRESS = r" at 0x[0-9a-fA-F]+"

_strict = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")).encode
_ascii = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":")).encode
_identities: dict[int, tuple[object, str]] = {}
_opaque: list[int] = []


def encode(request: dict[str, Any]) -> bytes:
    try:
        text = _ascii(request)  # Three times as fast on long text, but it lets lone surrogates through.
        if "\\ud" in text or len(text) >= MAX_LINE_BYTES:
            text = _strict(request)
        return (text + "\n").encode()
    except (TypeError, ValueError, RecursionError):
        return (_strict(plain(request)) + "\n").encode()


def abridged(value: object) -> str:
    """Stands for a result that is too large or too deep to send."""
    return _excerpt(_strict(plain(value)).encode())


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {re.sub(_ADDRESS, '', _text(error))}"


def by_identity(value: object) -> str:
    return _label(value, _identity(value))


def plain(value: object) -> Any:
    return _Walk().visit(value)


class _Walk:
    def __init__(self, *, opens_objects: bool = True) -> None:
        self.opens_objects = opens_objects
        self.path: set[int] = set()
        self.objects_open = 0

    def visit(self, value: object) -> Any:
        if isinstance(value, str):
            return value.encode(errors="backslashreplace").decode()
        if value is None or isinstance(value, int):
            return value if value is None or value.bit_length() < 10_000 else hex(value)
        if isinstance(value, float):
            return value if value - value == 0 else json.dumps(value)
        if isinstance(value, (bytes, bytearray, memoryview)):
            return _excerpt(bytes(value))
        if id(value) in self.path:
            return "<itself>"
        if len(self.path) >= _MAX_NESTING:
            return by_identity(value)
        self.path.add(id(value))
        try:
            return self._open(value)
        except Exception:  # Someone else's __iter__, property or __getattr__ is no reason to fail their action.
            return by_identity(value)
        finally:
            self.path.discard(id(value))

    def _open(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, (list, tuple)) or kind.__name__ in ("deque", "dict_keys", "dict_values", "dict_items"):
            return [self.visit(item) for item in value]
        if isinstance(value, (set, frozenset)):
            return sorted(map(self.visit, value), key=_strict)
        if isinstance(value, Mapping):
            return self._fields(value.items())
        if hasattr(kind, "__dataclass_fields__"):
            fields = kind.__dataclass_fields__.values()
            return self._record(value, {field.name: field.repr for field in fields if hasattr(value, field.name)})
        if hasattr(kind, "model_dump"):
            return self.visit(value.model_dump())
        if hasattr(kind, "get_secret_value"):  # Its text is a row of stars, whatever it holds.
            return _label(value, _digest(_strict(self.visit(value.get_secret_value())).encode()))
        return self._object(value) if self.opens_objects else by_identity(value)

    def _fields(self, items: Collection[tuple[Any, Any]]) -> Any:
        pairs = [[self.visit(key), self.visit(item)] for key, item in items]
        fields = {key if isinstance(key, str) else _strict(key): item for key, item in pairs}
        return fields if len(fields) == len(pairs) else pairs

    def _record(self, value: object, is_shown: dict[str, bool]) -> Any:
        """A field that is kept out of the repr may be a secret, so only its digest goes."""
        fields = {name: self.visit(getattr(value, name)) for name in is_shown}
        return {name: it if is_shown[name] else f"#{_digest(_strict(it).encode())}" for name, it in fields.items()}

    def _object(self, value: Any) -> Any:
        text = _text(value)
        if not (re.fullmatch("(?s)<.*>", text) or re.search(_ADDRESS, text) or "..." in text):
            return self.visit(text)  # Dates, paths, decimals and the like say all that they hold.
        state = _state(value)
        is_record = state and text == object.__repr__(value) and not any(name.startswith("_") for name in state)
        if is_record and self.objects_open < _OBJECTS_OPENED:
            self.objects_open += 1
            fields = self._fields(state.items())
            self.objects_open -= 1
            return {type(value).__name__: fields}
        if hasattr(value, "tobytes"):  # Arrays and images change in place.
            mark = _digest(value.tobytes())
        elif state and not callable(value):
            mark = _digest(_strict(_Walk(opens_objects=False).visit(state)).encode())
        else:
            mark = _identity(value)
        return self.visit(f"{re.sub(_ADDRESS, '', text)} #{mark}")


def _state(value: object) -> dict[str, object]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def _text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return object.__repr__(value)


def _label(value: object, mark: str) -> str:
    return f"<{type(value).__name__}> #{mark}"


def _digest(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()[:32]


def _excerpt(data: bytes) -> str:
    text = data[:_BYTES_SHOWN].decode(errors="backslashreplace")
    return text if len(data) <= _BYTES_SHOWN else f"{text}… ({len(data):,} bytes in all) #{_digest(data)}"


def _identity(value: object) -> str:
    """A mark for this very object. Unlike its address, no later object and no other process gets the same one."""
    import weakref

    address = id(value)
    if known := _identities.get(address):
        return known[1]
    forget: Callable[..., object] = _identities.pop
    try:
        keeper: object = weakref.ref(value, lambda _: forget(address, None))
    except TypeError:  # Nothing will say when it dies, so it is kept alive for as long as its mark is.
        keeper = value
        _opaque.append(address)
        if len(_opaque) > _OPAQUE_KEPT:
            forget(_opaque.pop(0), None)
    return _identities.setdefault(address, (keeper, os.urandom(8).hex()))[1]
