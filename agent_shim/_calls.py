"""The forms that take one call: ask, do and record."""

from __future__ import annotations

import functools

from agent_shim import _link
from agent_shim._errors import AlreadyDone, NoSupervisor, Stopped, refusal
from agent_shim._steps import Step, awaited, not_awaitable
from agent_shim._values import by_identity, encode, plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any, NoReturn, TypeVar

    from agent_shim._link import Reply

    T = TypeVar("T")
    Function = TypeVar("Function", bound=Callable[..., Any])

_PARKED = b'{"op":"parked"}\n'


def act(kind: str, args: object = None, *, pace: bool = False, wait: float = 0, hold: float | None = None) -> Step:
    """Asks before an action, and raises unless it is allowed. The options are those of `step`."""
    return Step(kind, args, pace=pace, wait=wait, hold=hold)._ask()


async def act_async(
    kind: str, args: object = None, *, pace: bool = False, wait: float = 0, hold: float | None = None
) -> Step:
    return await Step(kind, args, pace=pace, wait=wait, hold=hold)._ask_async()


def lockout(detail: object = None) -> NoReturn:
    """Reports that the account is locked out. The agent is killed and locked, so this does not return.

    Call it from async code too: no other task should get to run.
    """
    detail = plain(detail)
    try:
        _link.ask(encode({"op": "observe", "signal": "lockout", "detail": detail and str(detail)[:2000]}))
    except NoSupervisor as error:
        if error.args != (_link.GONE,):  # Hanging up is how it answers a caller that it cannot kill.
            raise
    stop = Stopped("A lockout was reported. Do nothing more.")
    stop.rule = "lockout"
    raise stop


def once(
    kind: str,
    args: object = None,
    *,
    key: str,
    do: Callable[[], object],
    check: Callable[[], object] | None = None,
    pace: bool = False,
    wait: float = 0,
    hold: float | None = None,
) -> Any:
    """Gets approval if it is needed, records the intent, calls `do` and records what it returns.

    If the key has a result already, returns that, as JSON, and calls nothing. The options are those of `step`.
    """
    return perform(Step(kind, args, key=_given(key), check=check, pace=pace, wait=wait, hold=hold), do)


async def once_async(
    kind: str,
    args: object = None,
    *,
    key: str,
    do: Callable[[], object],
    check: Callable[[], object] | None = None,
    pace: bool = False,
    wait: float = 0,
    hold: float | None = None,
) -> Any:
    """`once`, for a `do` and a `check` that may be async."""
    return await perform_async(Step(kind, args, key=_given(key), check=check, pace=pace, wait=wait, hold=hold), do)


def guard(
    kind: str,
    *,
    ignore: Collection[str] = (),
    key: Callable[..., str] | None = None,
    check: Callable[..., object] | None = None,
    pace: bool = False,
    wait: float = 0,
    hold: float | None = None,
) -> Callable[[Function], Function]:
    """Makes each call of a function, sync or async, an action. Its arguments are the action's, but for `ignore`.

    `key` and `check` are called with the function's arguments, and make each call a `once`.
    """
    if not isinstance(kind, str):
        raise TypeError('`guard` takes the kind of action: write @guard("send_mail").')

    def decorate(function: Any) -> Any:
        import inspect

        signature = inspect.signature(function)
        if unknown := set(ignore) - set(signature.parameters):
            raise TypeError(f"`ignore` names {sorted(unknown)}; the parameters are {list(signature.parameters)}.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator acts after it has returned. Use `with step(...)` inside it.")

        def step_for(*args: Any, **kwargs: Any) -> Step:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            shown = {name: value for name, value in bound.arguments.items() if name not in ignore}
            if "self" in shown:  # All that the agent holds, secrets included, is not what it is about to do.
                shown["self"] = by_identity(shown["self"])
            name = _given(key(*args, **kwargs)) if key else None
            look = functools.partial(check, *args, **kwargs) if check else None
            return Step(kind, shown or None, key=name, check=look, pace=pace, wait=wait, hold=hold)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            return perform(step_for(*args, **kwargs), lambda: function(*args, **kwargs))

        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            return await perform_async(step_for(*args, **kwargs), lambda: function(*args, **kwargs))

        return functools.wraps(function)(guarded_async if inspect.iscoroutinefunction(function) else guarded)

    return decorate


def perform(step: Step, do: Callable[[], object]) -> Any:
    try:
        with step:
            step.result = not_awaitable(do())
    except AlreadyDone as earlier:
        return _stored(step, earlier)
    return step.result


async def perform_async(step: Step, do: Callable[[], object]) -> Any:
    try:
        async with step:
            step.result = await awaited(do())
    except AlreadyDone as earlier:
        return _stored(step, earlier)
    return step.result


def _stored(step: Step, earlier: AlreadyDone) -> Any:
    if step.id or earlier.error:  # With an id, this step was allowed, and the exception is an inner step's.
        raise earlier
    return earlier.result


def _given(key: str | None) -> str:
    if key is None:
        raise TypeError("`key` is None, which would let the action happen twice.")
    return key


def parked() -> list[dict[str, Any]]:
    """The unused requests for approval: `approval`, `status`, `kind`, `args`, `key`, `reason`, `retry`."""
    return _listed(_link.ask(_PARKED))


async def parked_async() -> list[dict[str, Any]]:
    return _listed(await _link.tell_async(_PARKED))


def _listed(reply: Reply) -> list[dict[str, Any]]:
    if "parked" not in reply:
        raise refusal(reply)
    return list(reply["parked"])


def explain_empty(result: T, advice: str) -> T | str:
    """`result`, or if it is empty, words that a model can act on. Given `[]`, a model asks again."""
    is_empty = result is None or (isinstance(result, (list, tuple, dict, set)) and not result)
    if is_empty or (isinstance(result, str) and result.strip() in ("", "[]", "{}", "null")):
        return f"No results. {advice}"
    return result
