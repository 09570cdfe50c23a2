"""Text that a user's pattern matches, for a drill to say."""

import re
import string
import warnings
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from killcord.patterns import first_match

_ALPHABET = string.ascii_letters + string.digits + " " + string.punctuation
_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w", "NOT_DIGIT": r"\D", "NOT_SPACE": r"\S", "NOT_WORD": r"\W"}
_CHOICES_TRIED = 8


def kind_matching(globs: tuple[str, ...], otherwise: str) -> str:
    if not globs:
        return otherwise
    return re.sub(r"\[![^]]*]|[*?]", "_", re.sub(r"\[([^]!])[^]]*]", r"\1", globs[0]))


def line_matching(match: str, unless: str, given: Iterable[str]) -> str | None:
    """One of the given lines if any will do, else one made from the pattern."""
    line = first_match(match, unless, map(str.encode, (*given, *_guesses(match))))
    return None if line is None else line.decode()


def _guesses(pattern: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern)
    except re.error:  # Syntax that only RE2 has.
        return
    for choice in range(_CHOICES_TRIED):
        yield _spell(parsed, choice)


def _spell(parsed: Any, choice: int) -> str:
    text = ""
    for code, value in parsed:
        match code.name:
            case "LITERAL":
                text += chr(value)
            case "ANY" | "NOT_LITERAL":
                text += "y" if value == ord("x") else "x"
            case "IN":
                text += _member(value)
            case "BRANCH":
                text += _spell(value[1][choice % len(value[1])], choice)
            case "SUBPATTERN":
                text += _spell(value[-1], choice)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, item = value
                text += _spell(item, choice) * min(max(least, 1), most)
            case "AT" if value.name == "AT_BOUNDARY" and choice % 2:  # As in `a.*\bb`.
                text += " "
    return text


def _member(items: Any) -> str:
    parts = []
    for code, value in items:
        if code.name == "CATEGORY":
            parts.append(_CLASSES[value.name.removeprefix("CATEGORY_")])
        elif code.name == "NEGATE":
            parts.append("^")
        else:
            parts.append("-".join(re.escape(chr(end)) for end in (value if code.name == "RANGE" else [value])))
    found = re.search(f"[{''.join(parts)}]", _ALPHABET + "".join(parts))
    return found[0] if found else ""
