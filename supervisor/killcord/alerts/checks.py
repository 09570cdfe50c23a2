"""For `init` and `check`. Every error here is free of secrets."""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable

from msgspec import Struct

from killcord.alerts.bot import UPDATES, Bot, read_token
from killcord.alerts.doorbell import workdir
from killcord.alerts.errands import Channel, FailedError, send
from killcord.alerts.heartbeat import beat
from killcord.alerts.outbox import Alert
from killcord.alerts.urls import UrlChannel, read_urls
from killcord.config.schema import Config, Telegram
from killcord.text import plain
from killcord.units import span


class Chat(Struct):
    id: int
    title: str
    is_group: bool
    user: int  # Who wrote.


def bot_name(telegram: Telegram) -> str:
    async def ask() -> str:
        with Bot(telegram).api() as api:
            return plain(str((await api.get_me()).username))

    return asyncio.run(ask())


def find_chat(telegram: Telegram, code: str, wait_s: float = 120) -> Chat:
    """The chat in which someone sends `code`. Anyone can write to a bot, so the first message would not do."""
    bot = Bot(telegram)

    async def listen() -> Chat:
        deadline, offset, seen = time.monotonic() + wait_s, None, 0
        while (left := deadline - time.monotonic()) > 0:
            with bot.api() as api:
                updates = await api.get_updates(offset, timeout=int(min(25, left + 1)), allowed_updates=UPDATES)
            for message in (update.message for update in updates):
                if message and message.from_user and code in (message.text or ""):
                    chat = message.chat
                    return Chat(chat.id, plain(chat.effective_name or ""), chat.id < 0, message.from_user.id)
            # Nothing is confirmed unless it blocks the view: it may be an answer that an agent has yet to collect.
            offset = updates[-1].update_id + 1 if len(updates) == 100 else None
            await asyncio.sleep(0.5 if len(updates) == seen > 0 else 0)
            seen = len(updates)
        raise FailedError(f"no message with {code} reached the bot in {span(wait_s)}. Send it one, and try again.")

    if (turn := bot.take_updates()) is None:
        raise FailedError("another agent is listening to this bot now. Copy the [telegram] table from its config.")
    try:
        return asyncio.run(listen())
    finally:
        os.close(turn)


def problems(config: Config) -> list[str]:
    """Whatever is sure to keep a message from arriving, found without the network."""
    found = []
    try:
        if config.telegram:
            read_token(config.telegram)
            if config.approval.rules and (why := Bot(config.telegram).deaf_because):
                found.append(f"nobody can answer in Telegram: {why}.")
    except FailedError as failure:
        found.append(str(failure))
    try:
        for channel in _url_channels(config):
            channel.service()
    except FailedError as failure:
        found.append(str(failure))
    for program in config.approval.on_answer[:1]:
        if not shutil.which(os.path.join(workdir(config) or "", program) if os.sep in program else program):
            found.append(f"`on_answer` runs {plain(program)}, which is missing or not executable.")
    return found


def send_test(config: Config) -> list[tuple[str, str]]:
    """Each channel with what went wrong, or with "" if the message was delivered."""

    async def attempt(name: str, sending: Awaitable[None]) -> tuple[str, str]:
        try:
            await sending
        except FailedError as failure:
            return name, str(failure)
        return name, ""

    async def send_all() -> list[tuple[str, str]]:
        alert = Alert(time.time(), "test", [], "Alerts reach you here.")
        attempts = [attempt(channel.name, send(channel, config.name, alert)) for channel in channels]
        if url := config.alerts.heartbeat_url:
            attempts.append(attempt("heartbeat", asyncio.to_thread(beat, url)))
        return await asyncio.gather(*attempts)

    channels: list[Channel] = [Bot(config.telegram)] if config.telegram else []
    unreadable = []
    try:
        channels += _url_channels(config)
    except FailedError as failure:
        unreadable = [("urls_file", str(failure))]
    return asyncio.run(send_all()) + unreadable


def _url_channels(config: Config) -> list[UrlChannel]:
    path = config.alerts.urls_file
    return [UrlChannel(path, name) for name in read_urls(path)] if path else []
