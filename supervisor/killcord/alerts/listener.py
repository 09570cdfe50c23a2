"""Hears button presses, typed replies and commands.

One killcord at a time polls a bot, so it answers for every agent of this user that shares the bot.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from typing import TYPE_CHECKING

from killcord import protocol
from killcord.alerts.bot import UPDATES, Bot, ConflictError, people, read_token
from killcord.alerts.cards import PRESS, TITLE
from killcord.alerts.commands import COMMAND, Agent, obey
from killcord.alerts.errands import FailedError, Post, RefusedError
from killcord.alerts.questions import ID, open_questions
from killcord.errors import KillcordError
from killcord.store import registry
from killcord.text import plain

if TYPE_CHECKING:
    from telegram import CallbackQuery, Message

_POLL_S = 25
# An approval must be nothing else: "approve if you fix the title" is not one. Nor is "no problem" a rejection.
_APPROVAL = re.compile(rf"(?i)/?(?P<word>approved?|yes|ok)(?:\s+(?P<id>{ID}))?[\s.!]*")
_REJECTION = re.compile(
    rf"(?is)/?(?P<word>reject(?:ed)?\b|no(?=$|[,.:!]|\s+{ID}\b))(?:\s+(?P<id>{ID})\b)?[\s,.:!-]*(?P<reason>.*)"
)
_HOW = 'Reply to the request\'s own message with just "approve", or with "reject" and a reason.'


class Listener:
    name = "Telegram answers"

    def __init__(self, post: Post, bot: Bot) -> None:
        self.post, self.bot = post, bot
        self._has_last_look = False

    def is_due(self) -> bool:
        return self._is_needed() and not self._has_last_look

    def _is_needed(self) -> bool:
        is_pending = any(it.status == "pending" for it in self.post.outbox.questions.values())
        return not self.bot.deaf_because and (is_pending or self.bot.settings.commands)

    def _should_wait(self) -> bool:
        return self._is_needed() and not self.post.is_ending

    async def run(self) -> None:
        try:
            turn = self.bot.take_updates()
        except OSError:  # With no home to keep the lock in, there is no list of other agents either.
            turn = os.open(os.devnull, os.O_RDONLY)
        if turn is None:
            self._has_last_look = self.post.is_ending
            return await asyncio.sleep(0.2)
        try:
            return await self._listen()
        except ConflictError as conflict:
            self.bot.deaf_because = str(conflict)
            self.post.warnings["telegram:conflict"] = f"Telegram is send-only until the next start: {conflict}."
            return None
        finally:
            os.close(turn)

    async def _listen(self) -> None:
        """An update is confirmed, by the next poll's offset, only after it was acted on."""
        offset = None  # Never kept: after an idle week, Telegram numbers updates afresh.
        while True:
            waits = self._should_wait()
            with self.bot.api() as api:
                poll = asyncio.create_task(api.get_updates(offset, timeout=_POLL_S * waits, allowed_updates=UPDATES))
                while not poll.done() and (not waits or self._should_wait()):
                    await asyncio.wait([poll], timeout=0.2)
                if poll.cancel():
                    await asyncio.wait([poll])
                    continue
                updates = poll.result()
            for update in updates:
                if update.callback_query:
                    await self._on_press(update.callback_query)
                elif update.message:
                    await self._on_message(update.message)
            offset = updates[-1].update_id + 1 if updates else None
            if not updates:
                self._has_last_look = self.post.is_ending and not waits
                return await asyncio.sleep(0.1 * waits)  # In case a proxy ends each long poll at once.

    async def _on_press(self, press: CallbackQuery) -> None:
        agents = self._agents(press.message.chat.id if press.message else 0, press.from_user.id)
        is_kept, said = True, "You may not answer this."
        if agents and (pressed := PRESS.fullmatch(press.data or "")):
            answer = protocol.Answer(pressed[2], pressed[1] == "approve", by=f"telegram:{press.from_user.id}")
            is_kept, said = await self._record(agents, answer)
        with contextlib.suppress(FailedError), self.bot.api() as api:  # A late press still counts.
            await api.answer_callback_query(press.id, said.encode("utf-16")[:400].decode("utf-16", "ignore"))
        if not is_kept:
            await self._say(said, must_arrive=True)

    async def _on_message(self, message: Message) -> None:
        text, user = (message.text or "").strip(), message.from_user
        if not user or message.forward_origin or not (agents := self._agents(message.chat.id, user.id)):
            return
        if command := COMMAND.fullmatch(text):
            if (obeying := [it for it in agents if it.obeys]) and await self._is_for_us(command["bot"]):
                sent_at, by = message.date.timestamp(), f"telegram:{user.id}"
                title, lines = await asyncio.to_thread(obey, obeying, self.post.folder, command, sent_at, by)
                await self._say(title, lines)
            return
        about = self._replied_to(message)
        typed = _APPROVAL.fullmatch(text) or _REJECTION.fullmatch(text)
        is_vague = bool(typed and typed["word"].lower() in ("yes", "ok", "no"))
        if typed and (request_id := (typed["id"] or about).lower()) and about in ("", request_id):
            reason = typed.groupdict().get("reason", "")
            answer = protocol.Answer(request_id, typed.re is _APPROVAL, reason, f"telegram:{user.id}")
            is_kept, said = await self._record(agents, answer, is_vague=is_vague)
            await self._say(f"{request_id}: {said}", must_arrive=not is_kept)
        elif about or (typed and (message.chat.id > 0 or not is_vague)):
            await self._say(f"That was not taken as an answer. {_HOW}")

    def _replied_to(self, message: Message) -> str:
        """The id of the request whose message this is a reply to, if any."""
        earlier, own_id = message.reply_to_message, read_token(self.bot.settings).partition(":")[0]
        if not (earlier and earlier.from_user and str(earlier.from_user.id) == own_id):
            return ""
        found = TITLE.match(earlier.text or earlier.caption or "")
        return found[1] if found else ""

    async def _is_for_us(self, mentioned: str | None) -> bool:
        with self.bot.api() as api:
            return not mentioned or mentioned.lower() == str((await api.get_me()).username).lower()

    def _agents(self, chat: int, user: int) -> list[Agent]:
        """Those that use this bot, and take this person's word in this chat."""
        token, own = read_token(self.bot.settings), self.post.folder
        others = [(folder, it.config) for folder, it in registry.agents() if folder.path != own.path]
        agents = []
        for folder, config in [(own, self.post.config), *others]:
            with contextlib.suppress(FailedError):
                settings = config.telegram
                if settings and settings.chat_id == chat and user in people(settings) and read_token(settings) == token:
                    agents.append(Agent(folder, config, settings.commands))
        return agents

    async def _record(
        self, agents: list[Agent], answer: protocol.Answer, *, is_vague: bool = False
    ) -> tuple[bool, str]:
        """Returns once the answer is on disk: whether nothing was lost, and what to tell the person."""
        try:
            for agent in agents:
                if question := open_questions(agent.folder, agent.config).get(answer.approval):
                    if is_vague and question.asked.retry:
                        return False, f"Yes and no could each mean either here, so nothing was recorded. {_HOW}"
                    reply = await asyncio.to_thread(agent.send, answer, self.post.folder)
                    question.status, question.reason = reply["status"], question.reason or answer.reason
                    return True, question.outcome[:400]
        except (KillcordError, OSError) as error:
            return False, f"NOT recorded: {plain(str(error))[:400]}"
        return True, "That request is no longer open, so nothing has changed."

    async def _say(self, title: str, lines: list[str] | None = None, *, must_arrive: bool = False) -> None:
        """With `must_arrive`, a failure leaves the update unconfirmed, so that it comes again."""
        with contextlib.suppress(RefusedError if must_arrive else FailedError):
            await self.bot.send(title, lines or [], "")
