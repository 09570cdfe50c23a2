"""The proxy's own errors, in a form that every client shows, and the provider's errors that mean a lockout."""

import re
from typing import Any

import msgspec
from aiohttp import web

_SUSPENDED_CODES = {"account_deactivated", "account_suspended", "organization_deactivated", "CONSUMER_SUSPENDED"}
# Anchored, because an error may go on to quote the request.
_SUSPENDED_MESSAGE = re.compile(
    r"(?i)((this|your|the) )?(\w+ )?(organization|account) ((has been|is|was) )?(disabled|suspended|deactivated)\b"
)


class Refused(Exception):
    """400 with `billing_error` is the one answer that ends Claude Code, Codex and Gemini CLI, and no SDK retries."""

    def __init__(self, message: str, status: int = 400, *, verdict: str = "") -> None:
        self.message, self.status, self.verdict = message, status, verdict

    def response(self) -> web.Response:
        may_retry = self.status in (429, 502)
        error = {
            "type": "api_error" if may_retry else "billing_error",
            "code": self.status,
            "status": "UNAVAILABLE" if may_retry else "FAILED_PRECONDITION",
            "message": f"killcord: {self.message}",
        }
        headers = {} if may_retry else {"x-should-retry": "false"}
        if self.verdict:
            headers["x-killcord-verdict"] = self.verdict
        body = msgspec.json.encode({"type": "error", "error": error})
        return web.Response(status=self.status, body=body, headers=headers, content_type="application/json")


def is_suspension(status: int, error: Any) -> bool:
    """A bad key, an empty balance and a rate limit are not: none of them means that the provider has acted."""
    error = {"message": error} if isinstance(error, str) else error
    if status == 429 or not isinstance(error, dict):
        return False
    details = error.get("details")
    reasons = [it.get("reason") for it in details if isinstance(it, dict)] if isinstance(details, list) else []
    codes = map(str, (error.get("code"), error.get("type"), *reasons))
    return not _SUSPENDED_CODES.isdisjoint(codes) or bool(_SUSPENDED_MESSAGE.match(str(error.get("message"))))
