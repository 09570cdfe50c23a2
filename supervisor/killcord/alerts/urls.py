"""Slack, Discord, ntfy, e-mail, webhooks and the rest, through apprise. Each URL is a channel."""

from __future__ import annotations

import asyncio
import logging
import re
from collections import Counter
from typing import TYPE_CHECKING

from killcord.alerts.errands import FailedError
from killcord.alerts.secret_file import read_lines

if TYPE_CHECKING:
    import apprise

# Chat services act on these even in plain text: @everyone, <!channel>, <http://…|a label>, [a label](http://…).
_LIVE = re.compile(r"@(?=\S)|<(?=[!@#]|\w+:)|\](?=\()")


def read_urls(path: str) -> dict[str, str]:
    """By name: `slack`, `slack 2`. A URL is a secret, and a corrected one should inherit what is waiting."""
    urls, seen = {}, Counter[str]()
    for number, line in enumerate(read_lines(path, "one apprise URL a line"), 1):
        url = line.strip("\"'")
        if not (scheme := re.match(r"(\w{1,20})://", url)):
            raise FailedError(f"entry {number} of {path} is not a URL. Write one a line, as in ntfy://…", lasting=True)
        seen[name := scheme[1].lower()] += 1
        urls[f"{name} {seen[name]}" if seen[name] > 1 else name] = url
    if not urls:
        raise FailedError(f"{path} holds no URL. Write one a line, as in ntfy://…", lasting=True)
    return urls


class UrlChannel:
    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name

    def service(self) -> apprise.Apprise:
        logging.disable()  # It logs URLs.
        try:
            import apprise
        except ImportError:
            raise FailedError(
                "`urls_file` needs apprise. Install killcord with its `alerts` extra", lasting=True
            ) from None
        service = apprise.Apprise()
        if not service.add(read_urls(self.path).get(self.name, "")):
            raise FailedError(f"apprise cannot use the {self.name} URL in {self.path}. Check its form", lasting=True)
        return service

    async def send(self, title: str, lines: list[str], tail: str, *, urgent: bool) -> None:
        body = "\n".join([*(_LIVE.sub("\\g<0>\u200b", line) for line in lines), tail])

        def notify() -> bool:
            return bool(self.service().notify(body, title, "failure" if urgent else "warning", body_format="text"))

        if not await asyncio.to_thread(notify):
            raise FailedError("the service did not take it. To see why, run: apprise -vv -b test 'THE URL'")
