"""Users' regular expressions. RE2 runs in linear time, so no pattern or text can stall the supervisor."""

from collections.abc import Callable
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
