"""The agent's side of killcord: ask before acting. Every rule and counter lives in the supervisor.

    agent_shim.act("reply", {"to": post.id})    # raises unless it is allowed
    agent_shim.lockout("login page shown")      # kills and locks the agent

It uses only the standard library, and `killcord run` makes it importable in any Python 3.9+ that it starts.
"""

from agent_shim._calls import act, act_async, explain_empty, guard, lockout, once, once_async, parked, parked_async
from agent_shim._errors import (
    AlreadyDone,
    BadRequest,
    Denied,
    NoSupervisor,
    OutcomeUnknown,
    Pending,
    Refused,
    Stop,
    Stopped,
)
from agent_shim._runs import Run, current_run
from agent_shim._steps import FOREVER, Step
from agent_shim._turns import Turn

run, step, turn = Run, Step, Turn

__all__ = [
    "FOREVER",
    "AlreadyDone",
    "BadRequest",
    "Denied",
    "NoSupervisor",
    "OutcomeUnknown",
    "Pending",
    "Refused",
    "Run",
    "Step",
    "Stop",
    "Stopped",
    "Turn",
    "act",
    "act_async",
    "current_run",
    "explain_empty",
    "guard",
    "lockout",
    "once",
    "once_async",
    "parked",
    "parked_async",
    "run",
    "step",
    "turn",
]
