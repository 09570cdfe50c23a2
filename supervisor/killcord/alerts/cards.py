"""Each question has one message in Telegram, which is edited to show how it stands."""

import re

from killcord.alerts.bot import Bot, compose, length
from killcord.alerts.errands import Post, RefusedError
from killcord.alerts.outbox import Card
from killcord.alerts.questions import ID, Question, content_lines
from killcord.text import plain
from killcord.units import moment

TITLE = re.compile(rf"Request ({ID}): ")
PRESS = re.compile(rf"(approve|reject):({ID})")

_MAX_INLINE = 2800  # The rest of a message is kept for the title and the longest footer.
_MAX_FILE_BYTES = 45 << 20
_UNSHOWN = "(Telegram would not take all of this as a file.)"


class Cards:
    name = "Telegram requests"

    def __init__(self, post: Post, bot: Bot) -> None:
        self.post, self.bot = post, bot
        self.cards = post.outbox.cards

    def is_due(self) -> bool:
        return bool(self._next())

    def _next(self) -> Question | None:
        for question in self.post.outbox.questions.values():
            card = self.cards.get(question.id)
            if not card and question.status == "pending":
                return question
            if card and (question.is_over or card.footer != self._footer(question, card)):
                return question
        return None

    async def run(self) -> None:
        question = self._next()
        assert question
        card = self.cards.get(question.id)
        if not card or (card.chat != self.bot.chat and question.status == "pending"):
            self.cards[question.id] = Card(await self._content(question), self.bot.chat)
        elif card.footer != (footer := self._footer(question, card)):
            if question.status == "pending" or (card.message and card.chat == self.bot.chat):
                await self._show(question, card, footer)
            card.footer = footer
        else:
            del self.cards[question.id], self.post.outbox.questions[question.id]
        self.post.save()

    async def _content(self, question: Question) -> list[str]:
        """What the message shows. If that is not all of it, the file goes first, so no button comes before it."""
        lines = [f"action: {plain(question.asked.kind)}", *content_lines(self.post.folder, question.asked)]
        whole = "\n".join(lines)
        if length(whole) <= _MAX_INLINE:
            return lines
        start, data, name = whole[:600] + "…", whole.encode(), f"request-{question.id}.txt"
        if len(data) > _MAX_FILE_BYTES:
            return [start, _UNSHOWN]
        try:
            with self.bot.api() as api:
                caption = f"Request {question.id}: all of it"
                await api.send_document(self.bot.chat, data, caption, filename=name, write_timeout=120)
        except RefusedError:
            return [start, _UNSHOWN]
        return [start, f"(That is only the start. Read all of it in {name}, above.)"]

    async def _show(self, question: Question, card: Card, footer: str) -> None:
        from telegram import InlineKeyboardButton, InlineKeyboardMarkup

        message = compose(f"Request {question.id}: {self.post.config.name} {question.state}", card.lines, footer)
        buttons = [
            [InlineKeyboardButton(question.choice(approve=verb == "approve"), callback_data=f"{verb}:{question.id}")]
            for verb in ("approve", "reject")
            if question.status == "pending" and not (self._deaf_because(card) or self.post.is_ending)
        ]
        message["reply_markup"] = InlineKeyboardMarkup(buttons)
        try:
            with self.bot.api() as api:
                if card.message:
                    await api.edit_message_text(chat_id=card.chat, message_id=card.message, **message)
                else:
                    card.message = (await api.send_message(card.chat, **message)).message_id
        except RefusedError:  # For an edit: it reads that way already, or the person deleted it.
            if not card.message:
                raise

    def _deaf_because(self, card: Card) -> str:
        return "you have not been shown all of it" if card.lines[-1] == _UNSHOWN else self.bot.deaf_because

    def _footer(self, question: Question, card: Card) -> str:
        if question.status != "pending":
            return question.outcome[:400]
        lines = [question.advice + (f" It expires {moment(question.expires_at)}." if question.expires_at else "")]
        typed = '"approve", or with "reject" and a reason'
        if question.asked.retry:
            typed = " or ".join(f'"{v}" ({question.choice(approve=v == "approve")})' for v in ("approve", "reject"))
        if because := self._deaf_because(card):
            lines.append(f"You cannot answer here, because {because}. Answer in a terminal:")
        elif self.post.is_ending:
            lines.append(
                f"killcord is not running, so a button would be lost. Reply to this message with {typed}. "
                "It is read at the next start, if that is within 24 hours. Or answer in a terminal:"
            )
        else:
            lines.append(f"Tap a button, or reply to this message with {typed}. Or answer in a terminal:")
        return "\n".join([*lines, f"killcord approvals {question.id}"])
