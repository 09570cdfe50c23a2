"""Users' regular expressions. RE2 runs in linear time, so no pattern or text can stall the supervisor."""

from collections.abc import Callable, Iterable
from functools import cache


@cache
def matcher(pattern: str) -> Callable[[bytes], object]:
    """A search over UTF-8 text, in which ^ and $ match at each line. Raises ValueError for a bad pattern."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    try:
        search: Callable[[bytes], object] = re2.compile(b"(?m)" + pattern.encode(), options).search
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace").replace("(?m)", "")) from None
    return search


def first_match(match: str, unless: str, texts: Iterable[bytes]) -> bytes | None:
    """The first text that shows `match` and not `unless`, which may be empty."""
    search = matcher(match)
    for text in texts:
        if search(text) and not (unless and matcher(unless)(text)):
            return text
    return None
