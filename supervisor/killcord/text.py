"""Making an agent's text safe to store and to show."""

import re
from _blake2 import blake2b  # hashlib's own, without the 3 MiB of OpenSSL that hashlib loads.
from collections.abc import Iterator

import msgspec

PREVIEW_CHARS = 160

_NAMED_SECRET = re.compile(
    r"""(?i)((?:pass(?:word|wd|phrase)|secret|token|api[_-]?key|(?:access|private)[_-]?key|authorization|cookie"""
    r"""|credential)(?![a-z])[\w-]{0,20}(?:\\?["']?\s{0,4}[:=]\s{0,4})|--(?:password|token|api-key)\s)"""
    r"""(?:(\\?["'])(?:(?!\2)(?:\\.|.))*|(?:(?:bearer|basic)\s)?[^\s"'\\,&}]+)"""
)
_SHAPED_SECRET = re.compile(
    r"\b(?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w.-]{12,}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}|\d{6,12}:[\w-]{30,}|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?<=PRIVATE KEY-----)[\s\S]+"
)
# A plain scan for these is far quicker than the two patterns, and most text has none.
_SECRET_HINT = re.compile(r"pass|secret|token|key|auth|cookie|cred|bearer|k[-_]|gh._|github_|glpat|hf_|xox|akia|asia"
                          r"|aiza|eyj|\d:[\w-]{30}|@")  # fmt: skip
_canonical = msgspec.json.Encoder(order="sorted").encode


def mask(text: str) -> str:
    """Hides whatever is named or shaped like a credential."""
    if not _SECRET_HINT.search(text.lower()):
        return text
    return _NAMED_SECRET.sub(r"\1\2***", _SHAPED_SECRET.sub("***", text))


def plain(text: str) -> str:
    """One line in which control codes and direction marks show as escapes and do nothing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\u200d" else c.encode("unicode_escape").decode() for c in text)


def plain_lines(text: str) -> str:
    return "\n".join(map(plain, text.split("\n")))


def preview(text: str, chars: int = PREVIEW_CHARS) -> str:
    # Masking reads past the cut, so that a secret which straddles it is still recognised.
    masked = mask(text[: chars + 64])
    return masked if len(masked) <= chars and len(text) <= chars + 64 else masked[:chars] + "…"


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def fingerprint(value: object) -> tuple[str, str]:
    """The digest and preview of a JSON value. Key order changes neither."""
    data = _canonical(value)
    return digest(data), preview(data[: 8 * PREVIEW_CHARS].decode(errors="ignore"))


def strings_in(value: object) -> Iterator[str]:
    """Every string inside a JSON value. A list of strings also counts joined, as the command line it may be."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in(list(value.values()))
    elif isinstance(value, list):
        if len(value) > 1 and all(isinstance(item, str) for item in value):
            yield " ".join(value)
        for item in value:
            yield from strings_in(item)
