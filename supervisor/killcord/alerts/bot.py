"""python-telegram-bot, wrapped so that the token gets into no error and the agent's text stays text."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from killcord.alerts.errands import FailedError, RefusedError
from killcord.alerts.follower import TELEGRAM
from killcord.alerts.outbox import lock
from killcord.alerts.secret_file import read_lines
from killcord.config.load import state_home
from killcord.config.schema import Telegram
from killcord.text import plain

if TYPE_CHECKING:
    import telegram

MAX_TEXT = 4096
UPDATES = ("message", "callback_query")


class ConflictError(FailedError):
    """Something else takes this bot's updates."""


def read_token(settings: Telegram) -> str:
    """Finds it among quotes, or after `TOKEN=`."""
    lines = read_lines(settings.token_file, "the bot's token, from @BotFather")
    tokens = {token for line in lines for token in re.findall(r"\d+:[\w-]+", line, re.ASCII)}
    if len(tokens) != 1:
        found = "more than one bot token" if tokens else "no bot token"
        raise FailedError(f"{settings.token_file} holds {found}. Put one in it, shaped 123456:ABC…", lasting=True)
    return str(tokens.pop())


def people(settings: Telegram) -> tuple[int, ...]:
    """Whose word counts. A private chat has its user's id; in a group, nobody's does until they are listed."""
    return settings.users or ((settings.chat_id,) if settings.chat_id > 0 else ())


def length(text: str) -> int:
    """Telegram counts UTF-16 units."""
    return len(text.encode("utf-16-le", "replace")) // 2


class Bot:
    name = TELEGRAM

    def __init__(self, settings: Telegram) -> None:
        self.settings, self.chat = settings, settings.chat_id
        self.deaf_because = "" if people(settings) else "nobody in this group is listed in `users`, under [telegram]"
        self._api: telegram.Bot | None = None

    @contextlib.contextmanager
    def api(self) -> Iterator[telegram.Bot]:
        """Every call goes through here. The token is read each time, so that mending its file is enough."""
        token = read_token(self.settings)
        logging.disable()  # httpx logs each URL, and the token is in it.
        import telegram
        from telegram.request import HTTPXRequest

        try:
            if not self._api or self._api.token != token:
                base_url, request = f"{self.settings.api_url.rstrip('/')}/bot", HTTPXRequest(read_timeout=10)
                self._api = telegram.Bot(token, base_url, request=request, get_updates_request=request)
            yield self._api
        except FailedError:
            raise
        except Exception as error:
            raise self._explain(error, plain(str(error).replace(token.partition(":")[2], "***"))[:200]) from None

    def _explain(self, error: Exception, said: str) -> FailedError:
        from telegram import error as errors

        if isinstance(error, errors.RetryAfter):
            wait = error.retry_after
            return FailedError(said, retry_in=wait.total_seconds() if isinstance(wait, timedelta) else wait)
        if isinstance(error, errors.ChatMigrated):
            self.chat = error.new_chat_id
            self.deaf_because = f"this group has a new id. Set chat_id = {self.chat} under [telegram], and reload"
            return FailedError(self.deaf_because, retry_in=0.01)
        if isinstance(error, errors.Conflict):
            return ConflictError("another program takes this bot's updates (409). Give killcord a bot of its own")
        if isinstance(error, errors.InvalidToken):
            return FailedError(f"the token was refused ({said}). Check {self.settings.token_file}", lasting=True)
        if isinstance(error, errors.Forbidden) or "chat not found" in said.lower():
            advice = "Check chat_id, and send the bot a message from that chat first"
            return FailedError(f"the bot may not write to chat {self.chat} ({said}). {advice}", lasting=True)
        if isinstance(error, errors.BadRequest):
            return RefusedError(said, lasting=True)
        return FailedError(f"no answer from Telegram ({said or type(error).__name__})")

    async def send(self, title: str, lines: list[str], tail: str, *, urgent: bool = False) -> None:
        with self.api() as api:
            await api.send_message(self.chat, **compose(title, lines, tail))

    def take_updates(self) -> int | None:
        """A lock, because two pollers take each other's updates. None if another killcord here is polling."""
        os.makedirs(state_home(), 0o700, exist_ok=True)
        return lock(os.path.join(state_home(), f".telegram-{read_token(self.settings).partition(':')[0]}.lock"))


def compose(title: str, lines: list[str], tail: str) -> dict[str, Any]:
    """A message with `lines` as a block of code, in which no link, mention or command is live. No markup is parsed."""
    from telegram import LinkPreviewOptions, MessageEntity

    block, room = "\n".join(lines), MAX_TEXT - length(title) - length(tail) - 2
    if length(block) > room:
        block = block.encode("utf-16-le")[: 2 * max(0, room - 1)].decode("utf-16-le", "ignore") + "…"
    return {
        "text": "\n".join(filter(None, (title, block, tail))),
        "entities": [MessageEntity("pre", length(title) + 1, length(block))] if block else [],
        "link_preview_options": LinkPreviewOptions(is_disabled=True),
    }
