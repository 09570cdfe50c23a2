"""What a model call may cost before it is made, and what it did cost after."""

import functools
import re
from decimal import Decimal

from genai_prices import Usage
from msgspec import Struct

from killcord.proxy.apis import Api
from killcord.proxy.prices import CAUTIOUS, Prices, usage_of
from killcord.proxy.prompt import Prompt

_OPEN_ENDED_TOKENS = 32_768  # Reserved for output with no cap, and for context that only the provider can see.
_RESERVED_IN_STEPS_OF = 256
_BYTES_A_TOKEN = 3  # Prose and code take about 4.
_HIDDEN_TOKENS = 1000  # Thinking is billed but may not be shown: this many, and more for each second.
_HIDDEN_TOKENS_A_SECOND = 100
_ATTACHMENT = re.compile(rb'[",][A-Za-z0-9+/]{20000,}')  # Base64 is billed by the picture, not by its length.
_ATTACHMENT_TOKENS = 5000
_MAX_MODELS = 1000


class Bill(Struct):
    model: str
    input_tokens: int = 0
    output_tokens: int = 0
    usd: Decimal = Decimal(0)
    warnings: dict[str, str] = {}  # By topic. Each says why this is an estimate.


class Bills:
    def __init__(self, prices: Prices) -> None:
        self.prices = prices
        self._excess: dict[str, int] = {}  # For each model, the most by which a bill has passed its request's size.
        self._ceiling_usd = functools.lru_cache(4096)(self._price_ceiling)

    def reserve(self, prompt: Prompt, origin: str) -> tuple[int, Decimal]:
        """Tokens and dollars that the call is unlikely to pass. Too much only makes parallel calls wait."""
        sent, output = _size(prompt)
        sent += self._excess.get(prompt.model, _OPEN_ENDED_TOKENS)
        sent += -sent % _RESERVED_IN_STEPS_OF
        return sent + output, self._ceiling_usd(prompt.model, origin, sent, output)

    def _price_ceiling(self, model: str, origin: str, sent: int, output: int) -> Decimal:
        return self.prices.cost(Usage(input_tokens=sent, output_tokens=output), (model,), origin).usd

    def settle(self, prompt: Prompt, reply: Api, origin: str, seconds: float) -> Bill:
        bill = Bill(str(reply.model or prompt.model)[:256])
        usage = usage_of(reply, reply.usage)
        if reply.error and not (usage or reply.output_chars):
            return bill  # Turned away before any work, as with an error status.
        if not (usage and reply.is_final):
            usage = _estimate(prompt, reply, usage, seconds)
            bill.warnings["proxy:no usage"] = (
                f"a call to {bill.model or 'a model'} ended without reporting its usage, so it was charged a cautious "
                "estimate. The agent interrupted it, the provider cut it short, or it runs in the background."
            )
        tiers = {"speed": reply.usage.get("speed"), "service_tier": reply.usage.get("service_tier") or reply.tier}
        context = {key: str(value) for key, value in tiers.items() if value}
        if reply.searches:
            usage += Usage(**reply.searches)
        models = bill.model, prompt.model
        self._charge(bill, usage, models, origin, context)
        for report in reply.side_calls:
            if usage := usage_of(reply, report):
                self._charge(
                    bill, usage, (str(report["model"])[:256],) if "model" in report else models, origin, context
                )
        if origin == "https://openrouter.ai" and _is_amount(reply.usage.get("cost")) and not reply.usage.get("is_byok"):
            bill.usd, bill.warnings = Decimal(str(reply.usage["cost"])), {}  # It depends on who served the call.
        if reply.is_final and len(self._excess) < _MAX_MODELS:
            self._learn(prompt, bill)
        return bill

    def _charge(self, bill: Bill, usage: Usage, models: tuple[str, ...], origin: str, context: dict[str, str]) -> None:
        cost = self.prices.cost(usage, models, origin, context)
        bill.input_tokens += int(usage.input_tokens)
        bill.output_tokens += int(usage.output_tokens)
        bill.usd += cost.usd
        if not cost.is_listed:
            bill.warnings[f"proxy:no price:{models[0]}"] = (
                f"no price is known for the model {models[0]!r}, so it is charged a cautious estimate: "
                f"${CAUTIOUS.input} in and ${CAUTIOUS.output} out, per million tokens. "
                "Set its price with a [[price]] table in killcord's config."
            )

    def _learn(self, prompt: Prompt, bill: Bill) -> None:
        sent, output = _size(prompt)
        # Counted as input, where an output token may cost as much as eight.
        excess = max(0, bill.input_tokens - sent) + 8 * max(0, bill.output_tokens - output)
        self._excess[prompt.model] = max(2 * excess, self._excess.get(prompt.model, 0))


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _size(prompt: Prompt) -> tuple[int, int]:
    return len(prompt.body) // 2, prompt.max_output or _OPEN_ENDED_TOKENS


def _estimate(prompt: Prompt, reply: Api, partial: Usage | None, seconds: float) -> Usage:
    """Keeps what a cut stream did report, and errs high on the rest."""
    usage = partial or Usage(input_tokens=0, output_tokens=0)
    if not usage.input_tokens:
        text, attachments = _ATTACHMENT.subn(b"", prompt.body)
        usage.input_tokens = len(text) // _BYTES_A_TOKEN + attachments * _ATTACHMENT_TOKENS + 1
    hidden = _HIDDEN_TOKENS + int(seconds * _HIDDEN_TOKENS_A_SECOND)
    if prompt.is_background:  # It goes on at the provider, where its end cannot be seen.
        hidden = prompt.max_output or _OPEN_ENDED_TOKENS
    shown = reply.output_chars // _BYTES_A_TOKEN
    usage.output_tokens = max(usage.output_tokens, min(shown + hidden, prompt.max_output or shown + hidden))
    return usage
