"""/status, /pending and /stop."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from killcord import control, protocol
from killcord.alerts import outbox
from killcord.alerts.questions import open_questions
from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.store.folder import StateFolder
from killcord.text import plain
from killcord.units import moment

COMMAND = re.compile(r"(?is)/(?P<verb>status|pending|stop)(?:@(?P<bot>\w+))?(?:\s+(?P<words>.*))?")


class Agent(Struct):
    folder: StateFolder
    config: Config
    obeys: bool

    def send(self, request: protocol.Control, own: StateFolder) -> dict[str, Any]:
        reply = control.send(self.folder, request)
        if not reply["running"] and self.folder is not own:
            control.deliver_alerts(self.folder)
        return reply


def obey(
    agents: list[Agent], own: StateFolder, command: re.Match[str], sent_at: float, by: str
) -> tuple[str, list[str]]:
    """The reply's title and lines. A first word that names an agent chooses it; else it is all that are running."""
    verb, words = command["verb"].lower(), command["words"] or ""
    first, _, rest = words.partition(" ")
    if named := [it for it in agents if it.config.name == first]:
        agents, words = named, rest
    elif verb != "pending":
        agents = [it for it in agents if it.folder is own or it.folder.supervisor()] or agents
    lines: list[str] = []
    for agent in agents:
        try:
            if verb == "stop":
                lines.append(_stop(agent, own, f"/stop from {by}, sent {moment(sent_at)}", words, sent_at))
            else:
                lines += _status(agent) if verb == "status" else _pending(agent)
        except (KillcordError, OSError) as error:
            lines.append(f"{agent.config.name}: FAILED: {error}")
    return (f"killcord {verb}", list(map(plain, lines))) if lines else ("Nothing waits for an answer.", [])


def _stop(agent: Agent, own: StateFolder, origin: str, reason: str, sent_at: float) -> str:
    if sent_at + 1 < outbox.load(agent.folder).resumed_at:  # Telegram rounds its times down.
        return f"{agent.config.name}: NOT stopped, as it was resumed or set up after that /stop. Send it again."
    reply = agent.send(protocol.Trip(f"{reason} ({origin})" if reason else origin), own)
    return f"{agent.config.name}: {'it was locked already' if reply['was_locked'] else 'stopped and locked'}."


def _status(agent: Agent) -> Iterator[str]:
    from killcord.insight.status import read_status
    from killcord.insight.terminal import amount

    status = read_status(agent.folder, agent.config)
    yield f"{status.name}: " + (f"LOCKED: {status.lock['reason']}" if status.lock else status.state)
    yield from (f"  {amount(it.count, it.used)} of {it.limit}" for it in status.limits if it.used or not it.built_in)
    yield from [f"  {len(status.approvals)} waiting for you: /pending"] * bool(status.approvals)
    yield from (f"  {line}" for line in status.warnings)


def _pending(agent: Agent) -> Iterator[str]:
    for question in open_questions(agent.folder, agent.config).values():
        if question.status == "pending":
            yield f"{question.id}: {agent.config.name} {question.state}"
            yield f"  {question.summary[:100]}"
