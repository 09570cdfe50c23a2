"""Single settings, as people type them. Each reader returns the clean value or raises ValueError with the fix."""

import datetime
import difflib
import re
import shlex
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from killcord.patterns import matcher

DAY_S = 86400
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_UNIT_S = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        DAY_S: "d day days",
        7 * DAY_S: "w week weeks",
    }.items()
    for name in names.split()
}


def suggest(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(choices)}."


def duration(value: object) -> float:
    fix = 'Write a number and a unit (ms, s, m, h, d), such as "30s" or "24h".'
    if not isinstance(value, str):
        raise ValueError(f"has no unit. {fix}")
    if re.search(r"(?<![A-Za-z])M\b", value):
        raise ValueError('could mean minutes or months. Write "m" for minutes, or days such as "30d".')
    text = " ".join(value.lower().split())
    text = "1" + text if text in _UNIT_S else {"hourly": "1h", "daily": "1d", "weekly": "1w"}.get(text, text)
    part = re.compile(r"(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})\s?([a-z]+)[\s,]*")
    parts = part.findall(text)
    if not parts or part.sub("", text) or any(unit not in _UNIT_S for _, unit in parts):
        raise ValueError(f"is not a length of time. {fix}")
    seconds = sum(float(number) * _UNIT_S[unit] for number, unit in parts)
    if not 0.001 <= seconds <= 3660 * DAY_S:
        raise ValueError("is out of range. Use at least 1ms and at most 3660d.")
    return seconds


def time_of_day(value: object) -> int:
    """Seconds after midnight."""
    if isinstance(value, datetime.time):
        return value.hour * 3600 + value.minute * 60 + value.second
    text = "".join(str(value).lower().split()).removesuffix(".").replace(".m", "m")
    text = {"midnight": "0:00", "noon": "12:00", "24:00": "0:00"}.get(text, text)
    found = re.fullmatch(r"(\d\d?)(?:[:.]([0-5]\d)(?::([0-5]\d))?)?([ap]m)?", text)
    if isinstance(value, str) and found and (found[2] or found[4]):
        hour, minute, second = (int(part or 0) for part in found.groups()[:3])
        if found[4] and 1 <= hour <= 12:
            return (hour % 12 + 12 * (found[4] == "pm")) * 3600 + minute * 60 + second
        if not found[4] and hour < 24:
            return hour * 3600 + minute * 60 + second
    raise ValueError('is not a time of day. Write it as "18:00" or "6pm"; a zone goes in `timezone`.')


def weekdays(value: object) -> tuple[int, ...]:
    """Monday is 0."""

    def index(word: str) -> int:
        for number, day in enumerate(WEEKDAYS):
            if len(word) >= 3 and f"{day}s".startswith(word):
                return number
        raise ValueError(f"has no day called {word!r:.40}. {suggest(word, WEEKDAYS)}")

    days: set[int] = set()
    written = re.sub(r" ?[-\u2013] ?| to ", "-", " ".join(" ".join(words(value)).lower().split()))
    for word in re.split(r"[, ]+", written):
        first, dash, last = {"weekday": "mon-fri", "weekend": "sat-sun"}.get(word.rstrip("s"), word).partition("-")
        start = index(first)
        days.update((start + offset) % 7 for offset in range((index(last if dash else first) - start) % 7 + 1))
    return tuple(sorted(days))


def timezone(value: object) -> str:
    import zoneinfo

    name = text(value).strip()
    if name.lower() == "local":
        return ""
    if city := {"est": "America/New_York", "mst": "America/Denver"}.get(name.lower()):
        raise ValueError(f"never moves to summer time, so it would be an hour out. Use a city, such as {city!r}.")
    try:
        return zoneinfo.ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in zoneinfo.available_timezones()}
    if name.lower() in zones:
        return zones[name.lower()]
    cities = {lowered.rpartition("/")[2]: zone for lowered, zone in zones.items()}
    close = difflib.get_close_matches(name.lower().rpartition("/")[2], cities, n=1, cutoff=0.8)
    fix = f"Did you mean {cities[close[0]]!r}?" if close else 'Use a name such as "Europe/Paris" or "UTC".'
    raise ValueError(f"is not a time zone. {fix}")


def amount(value: object) -> Decimal:
    written = str(value).strip().removeprefix("$")
    if isinstance(value, float | Decimal) and abs(Decimal(written).adjusted()) < 20:
        written = f"{Decimal(written):f}"
    if not re.fullmatch(r"\d+(_\d+)*(\.\d+)?", written) or Decimal(written) > 10**15:
        raise ValueError("is not an amount. Write a plain number from 0 up, such as 150, 2_000_000 or 2.50.")
    return Decimal(written)


def whole(value: object) -> int:
    number = amount(value)
    if "$" in str(value):
        raise ValueError("is in dollars, but this setting is a count. Dollars go in `usd`.")
    if number != int(number) or number.as_tuple().exponent == -3:  # 2.000 is two thousand in much of the world.
        raise ValueError("is not a whole number. Leave out the fraction, or write thousands as 1_000.")
    return int(number)


def positive(value: object) -> int:
    if not (number := whole(value)):
        raise ValueError("is too small. Use 1 or more.")
    return number


def chat_number(value: object) -> int:
    if not re.fullmatch(r"-?\d{1,18}", str(value).strip()):
        raise ValueError("is not a Telegram id. `killcord init --telegram` finds it for you.")
    return int(str(value))


def flag(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("is not a switch. Write true or false.")
    return str(value).lower() == "true"


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("is not text. Put something between quotes, or leave the setting out.")
    return value


def path(value: object) -> str:
    """The loader makes a setting read by this absolute, starting at the config's folder."""
    written = text(value).strip()
    if re.match(r"\$[\w{]", written) or "*" in written:
        raise ValueError("is taken as written, with no variables or wildcards. Name one path; ~ is your home.")
    if re.fullmatch(r"\d+:[\w-]{30,}", written):
        raise ValueError("looks like the token itself. Put the token in a file, and give that file's path.")
    return written


def url(value: object) -> str:
    written = text(value).strip()
    if not re.fullmatch(r"(?i)https?://[^\s/?#]+([/?#]\S*)?", written):
        raise ValueError("is not a web address. Start it with https:// or http://, and leave out any spaces.")
    return written


def name(value: object) -> str:
    if not re.fullmatch(r"\w[\w.@-]{0,63}", text(value).strip(), re.ASCII):
        raise ValueError('cannot name a folder or a service. Use up to 64 of a-z, A-Z, 0-9, "-", "_", "." and "@".')
    return str(value).strip()


def words(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str) and item.strip() for item in items):
        raise ValueError('names nothing. Write "one", or a list such as ["one", "two"], or leave the setting out.')
    return tuple(str(item).strip() for item in items)


def _reject_invisible(written: str) -> None:
    """Text pasted from a web page may look right and never match."""
    if found := re.search(r"[^\S\x00-\x7f]|[\u00ad\u200b\u200e\u200f\u2060\ufeff]", written):
        raise ValueError(f"holds an invisible or non-breaking character (U+{ord(found[0]):04X}). Type it again.")


def kinds(value: object) -> tuple[str, ...]:
    found = words(value)
    for kind in found:
        _reject_invisible(kind)
        if len(parts := re.split(r"[,|]", kind)) > 1:
            listed = [part.strip() for part in parts]
            raise ValueError(f"would match only a kind with that exact name. Write a list: {listed}.")
        if (meant := re.sub(r"(?<=\w)[.;]$", "", unicodedata.normalize("NFKC", kind))) != kind and meant.isascii():
            raise ValueError(f"would match only a kind with that exact name. Did you mean {meant!r}?")
        if kind.lower() in ("all", "any"):
            raise ValueError('would match only a kind with that exact name. For every kind, write "*".')
        if re.search(r"^\^|\$$|\.\+|(?:^|_)\.\*", kind):
            raise ValueError('is read as a glob, not a regular expression. Write * for any text, as in "mcp__*".')
        if re.fullmatch(r"\w+\(.*\)", kind):
            raise ValueError(
                "names arguments, which are no part of a kind. Keep the tool's name; approvals take `match`."
            )
    return found


def command(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = _split_command(value)
    if not isinstance(value, list) or not value or not all(isinstance(w, str) and "\0" not in w for w in value):
        raise ValueError('is not a command. Write it as ["python", "bot.py"], with every word in quotes.')
    if not value[0].strip():
        raise ValueError('names no program. Write it as ["python", "bot.py"].')
    return tuple(value)


def _split_command(line: str) -> list[str]:
    try:
        split = shlex.split(line)
    except ValueError:
        raise ValueError('has an unclosed quote. Close it, or write a list such as ["python", "bot.py"].') from None
    # Quoted text is blanked, unless a shell would expand something in it.
    bare = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\$`])*\"""", "_", line.strip())
    if re.search(r"[|&;<>$`\n]|^\w+=|(?:^|\s)~", bare):
        raise ValueError(f'needs a shell. Write ["sh", "-c", {line!r}].')
    return split


def pattern(value: object) -> str:
    if isinstance(value, list):
        raise ValueError('is a list. Write one regular expression, with | between the choices: "this|that".')
    written = text(value)
    _reject_invisible(written)
    if "\b" in written:
        raise ValueError(r"holds a backspace. Use single quotes, in which \b means a word boundary.")
    if "\n" in written:
        raise ValueError("holds a line break, which no single line can match. Write it on one line, in single quotes.")
    if re.fullmatch(r"/.+/[gm]?i[gm]?", written):
        raise ValueError("would look for those slashes. Leave them out; to ignore case, start with (?i).")
    if tag := re.search(r"(?<!\\)\[([A-Z]{4,}|[Ee]rror|[Ww]arn(?:ing)?)\](?![*+?{])", written):
        raise ValueError(f"would match just one of the letters in {tag[0]}. Write \\[{tag[1]}\\], in single quotes.")
    try:
        search = matcher(written)
    except ValueError as error:
        raise ValueError(
            f"is not a regular expression that RE2 accepts ({error!s:.100}). Put \\ before literal punctuation; "
            "in place of look-around, use `unless`."
        ) from None
    if search(b"") and search(b"any line"):
        raise ValueError("matches every line. Remove any stray | or trailing *.")
    return written
