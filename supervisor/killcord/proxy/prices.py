"""Tokens and dollars from a provider's usage report. genai-prices' bundled table is used as it is, with no download."""

import contextlib
import functools
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal

from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, calc_unit_price
from msgspec import Struct

from killcord.config.schema import Price, matches
from killcord.proxy.apis import MALFORMED, Api, Json

# Dollars per million tokens for a model with no price: above every provider's mainstream models.
CAUTIOUS = Price((), Decimal(15), Decimal(75), cache_read=Decimal("1.5"), cache_write=Decimal("18.75"))

_TABLE = get_snapshot()
_MILLION = 10**6
_KINDS = ("input", "output", "cache_read", "cache_write")
_PLAIN_COUNTS = {f"{kind}_tokens" for kind in (*_KINDS, "output_reasoning")}
# The last three apply only to counts that are not plain.
_PLAIN_RATES = {f"{kind}_mtok" for kind in _KINDS} | {
    "cache_write_1h_mtok",
    "web_searches_kcount",
    "storage_searches_kcount",
}


class Cost(Struct, frozen=True):
    usd: Decimal
    is_listed: bool  # False if the cautious price was used.


def usage_of(reply: Api, report: Json) -> Usage | None:
    """Its `input_tokens` include the cache, and its `output_tokens` the thinking."""
    provider, flavour = reply.extractor
    with contextlib.suppress(*MALFORMED):
        extract = _TABLE.find_provider(None, provider, None).extract_usage
        usage = extract({reply.usage_key: report}, api_flavor=flavour)[1]
        # Some compatible servers show thinking only in the total.
        if (rest := (report.get("total_tokens") or 0) - usage.input_tokens) > usage.output_tokens:
            usage.output_tokens = rest
        return usage if usage.input_tokens or usage.output_tokens else None
    return None


def _as_model(price: Price) -> ModelPrice:
    return ModelPrice(
        input_mtok=price.input,
        output_mtok=price.output,
        cache_read_mtok=price.cache_read,
        cache_write_mtok=price.cache_write,
    )


def _listings(model: str, origin: str) -> Iterator[ModelInfo]:
    """The upstream's own listing, then the maker's, then OpenRouter's, which has most open models."""
    bare = model.rpartition("/")[2]
    for name, provider, url in ((model, None, f"{origin}/"), (bare, None, None), (model, "openrouter", None)):
        with contextlib.suppress(LookupError):
            yield _TABLE.find_provider_model(name, None, provider, url)[1]


class Prices:
    def __init__(self, configured: tuple[Price, ...]) -> None:
        self.configured = configured
        self._find = functools.lru_cache(1024)(self._look_up)

    def _look_up(self, models: tuple[str, ...], origin: str) -> ModelInfo | ModelPrice | None:
        for price in self.configured:
            if any(matches(price.model, model) for model in models):
                return _as_model(price)
        for model in models:
            for listed in _listings(model, origin):
                # The table has zeros where it has no price. OpenRouter's free models say so in their names.
                if listed.get_prices(datetime.now(UTC)).input_mtok or model.endswith(":free"):
                    return listed
        return None

    def cost(self, usage: Usage, models: tuple[str, ...], origin: str, context: dict[str, str] | None = None) -> Cost:
        """`models` are the names that the call goes by, best first. `context` picks fast or priority rates."""
        found = self._find(models, origin)
        rates = found.get_prices(datetime.now(UTC), context) if isinstance(found, ModelInfo) else found
        return Cost(_total(rates or _as_model(CAUTIOUS), usage), found is not None)


def _total(rates: ModelPrice, usage: Usage) -> Decimal:
    """Plain text is summed here, because the library's general method would be a quarter of the proxy's time."""
    counts, listed = vars(usage), vars(rates)
    sent, read, written = (counts.get(f"{kind}_tokens", 0) for kind in ("input", "cache_read", "cache_write"))
    if read + written > sent:  # Its parts do not add up, so it earns no discount.
        read = written = 0
    elif not _PLAIN_COUNTS.issuperset(key for key in counts if counts[key]) or not _PLAIN_RATES.issuperset(listed):
        with contextlib.suppress(ValueError):
            return rates.calc_price(usage)["total_price"]
    parts = {"input": sent - read - written, "cache_read": read, "cache_write": written}
    usd = calc_unit_price(listed.get("output_mtok"), counts.get("output_tokens"), sent, _MILLION)
    for kind, count in parts.items():
        if count:
            rate = listed.get(f"{kind}_mtok")
            usd += calc_unit_price(listed.get("input_mtok") if rate is None else rate, count, sent, _MILLION)
    return usd
