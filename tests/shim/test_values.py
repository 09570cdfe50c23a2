"""Arguments that are not plain JSON."""

import array
import datetime
import enum
import json
import threading
import types
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_shim._values import encode
from killcord import protocol


def received(args):
    return protocol.decode(encode({"op": "act", "kind": "a", "args": args})).args


@dataclass
class Mail:
    to: str
    token: str = field(default="", repr=False)


class Open:
    def __init__(self, value):
        self.value = value


class Private:
    def __init__(self, value):
        self._value = value


class Slotted:
    __slots__ = ("value",)
    __init__ = Open.__init__


class Terse(Open):
    def __repr__(self):
        return "<Response [200]>"


class Broken(Open):
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("a\udc80", "a\\udc80"),
        ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
        (b"git push \xff", "git push \\xff"),
        ({3, 1, 2}, [1, 2, 3]),
        ({(1, 2): "a"}, {"[1,2]": "a"}),
        ([Path("/a"), Decimal("0.10"), datetime.date(2030, 1, 2)], ["/a", "0.10", "2030-01-02"]),
        (enum.Enum("Colour", "RED").RED, "Colour.RED"),
        (Open(Slotted(1)), {"Open": {"value": {"Slotted": {"value": 1}}}}),
        (types.MappingProxyType({"a": (1,)}), {"a": [1]}),
    ],
)
def test_a_person_is_shown_the_content(value, shown):
    assert received(value) == shown


@pytest.mark.parametrize(
    "make",
    [
        Open,
        Private,
        Slotted,
        Terse,
        Broken,
        lambda n: Mail("ada", str(n)),
        lambda n: bytes(100_000) + bytes([n]),
        lambda n: array.array("b", [n]),
        lambda n: 10**5000 + n,
    ],
)
def test_equal_values_look_alike_and_others_do_not(make):
    first, twin = make(1), make(1)
    assert received(first) == received(twin) != received(make(2))


@pytest.mark.parametrize("make", [object, threading.Lock, lambda: iter([]), lambda: lambda: 0])
def test_an_unreadable_object_is_like_itself_and_unlike_the_next_at_its_address(make):
    kept = make()
    assert received(kept) == received(kept)
    assert len({received(make()) for _ in range(200)}) == 200


def test_what_an_object_keeps_private_is_not_shown():
    assert "hunter2" not in json.dumps(received([Private("hunter2"), Mail("ada", "hunter2")]))


def test_an_iterator_is_not_consumed_and_a_cycle_ends():
    items, cycle = iter([1]), []
    cycle.append(cycle)
    assert received([items, cycle])[1] == ["<itself>"]
    assert list(items) == [1]


_ATOMS = st.none() | st.integers() | st.floats() | st.binary() | st.text(st.characters(categories=["Cs", "L", "Cc"]))


@given(st.recursive(_ATOMS, lambda inner: st.lists(inner) | st.dictionaries(_ATOMS, inner) | inner.map(Open)))
def test_anything_is_accepted_and_comes_back_from_parked_as_the_same_request(value):
    assert received(received(value)) == received(value)
