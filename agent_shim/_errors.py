"""Stops are not `Exception`s, so that retry loops let them through. Refusals are, and read well to a model."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STOPPED = "This run was stopped. Make no more calls; report that the task is unfinished."


class Stop(BaseException):
    """The work must end here."""


class Stopped(Stop):
    """This run was stopped. Once the exception has left `with run()`, `report` says why and what was done."""

    rule = ""
    report: dict[str, Any] | None = None


class NoSupervisor(Stop):
    """Nothing is there to ask, so nothing is allowed."""


class Refused(Exception):
    """This action must not happen now. Other work may go on."""

    approval = ""  # The id of the request that a person sees, if there is one.

    @property
    def reason(self) -> str:
        return str(self)


class Denied(Refused):
    """A rule or a person said no. `status` is `rejected` or `expired` when it concerns an approval."""

    rule = ""
    status = ""


class Pending(Refused):
    """A person has yet to answer. Asking again with the same arguments is the same request."""


class OutcomeUnknown(Refused):
    """A keyed action was begun and has no result: it is `running` elsewhere, or a person has been asked."""

    running = False


class AlreadyDone(Refused):
    """A keyed action has happened before, with this `result`."""

    result: Any = None
    error = False


class BadRequest(ValueError):
    """The supervisor could not use the request, and changed nothing."""


def refusal(reply: dict[str, Any]) -> BaseException:
    """The exception for a reply that does not allow."""
    verdict, approval = reply.get("verdict"), reply.get("approval")
    error: BaseException
    if verdict == "stop":
        error = Stopped(reply["reason"])
    elif verdict == "deny":
        error = Denied(reply["reason"])
    elif verdict == "pending":
        error = Pending(
            f"This was not done: it waits for a person's approval (request {approval}). "
            "Carry on with other work, and ask again later with exactly the same arguments."
        )
    elif verdict == "done":
        before = f"This was {'tried before and failed' if reply.get('error') else 'done before'}."
        error = AlreadyDone(reply.get("reason", before))
    elif verdict == "unknown" and reply.get("running"):
        error = OutcomeUnknown("Another caller is doing this now. Do not repeat it; ask again later for its result.")
    elif verdict == "unknown":
        error = OutcomeUnknown(
            f"This was begun before, and may have happened. A person has been asked (request {approval}). "
            "Do not do it another way."
        )
    else:
        return BadRequest(reply.get("error", reply))
    vars(error).update((name, value) for name, value in reply.items() if name != "reason")
    return error
