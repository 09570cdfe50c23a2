from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from killcord import protocol
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.config.load import DEFAULT_FILE
from killcord.errors import KillcordError
from killcord.store import enforced, registry
from killcord.store.folder import StateFolder
from killcord.text import plain

if TYPE_CHECKING:
    from killcord.alerts.questions import Question

    Found = tuple[StateFolder, str, Question]

_GUTTER = "  | "


@click.command()
@targeted
@json_option
@click.argument("request_id", required=False, metavar="[ID]")
def approvals(target: Target, as_json: bool, request_id: str | None) -> None:
    """Show what waits for your answer, in full.

    It covers all of your agents, unless you choose one or there is a ./killcord.toml.
    """
    if request_id:
        found = [_find(target, request_id)]
    else:
        found = list(_questions(target, everywhere=not os.path.exists(DEFAULT_FILE)))
    if as_json:
        from killcord.alerts.questions import as_facts

        return echo_json([as_facts(*each) for each in found])
    # What needs an answer comes last, where it stays on the screen.
    for folder, agent, question in sorted(found, key=lambda each: each[2].status == "pending"):
        if request_id or question.status == "pending":
            click.echo("\n".join(_in_full(folder, agent, question)) + "\n")
        else:
            click.echo(f"{question.id}  {agent}: {question.summary}")
            click.echo(f"  {question.outcome}\n")
    if not request_id and not any(question.status == "pending" for _, _, question in found):
        click.echo("Nothing waits for an answer.")
    return None


@click.command()
@targeted
@json_option
@click.argument("request_id", metavar="ID")
def approve(target: Target, as_json: bool, request_id: str) -> None:
    """Let one waiting action go ahead, once.

    The answer is kept until the agent asks again, even if nothing is running now.
    For an UNKNOWN OUTCOME it means: the action did not happen, so do it again.
    """
    _answer(target, request_id, as_json, approve=True, reason="")


@click.command()
@targeted
@json_option
@click.option("--reason", help="Why. The agent is told.")
@click.argument("request_id", metavar="ID")
@click.argument("words", nargs=-1, metavar="[REASON]")
def reject(target: Target, as_json: bool, request_id: str, reason: str | None, words: tuple[str, ...]) -> None:
    """Refuse one waiting action, or take back an approval that has not been used.

    For an UNKNOWN OUTCOME it means: the action happened, or must not, so never try it again.
    """
    _answer(target, request_id, as_json, approve=False, reason=reason or " ".join(words))


def _answer(target: Target, request_id: str, as_json: bool, *, approve: bool, reason: str) -> None:
    folder, agent, question = _find(target, request_id)
    reason = os.fsencode(reason).decode(errors="replace")
    reply = Target(None, None, folder.path).send(protocol.Answer(question.id, approve, reason))
    if as_json:
        return echo_json(reply | {"approval": question.id, "agent": agent, "retry": question.asked.retry})
    question.status, question.reason = reply["status"], question.reason or reason
    later = "" if reply["running"] else f" {agent} is not running; it gets the answer when it next asks."
    click.echo(f"{question.id}  {agent}: {question.summary}")
    return click.echo(question.outcome + later)


def _find(target: Target, typed: str) -> Found:
    from killcord.alerts.questions import ID

    request_id = typed.strip().lower()
    if not re.fullmatch(ID, request_id):
        raise KillcordError(f"{typed!r} is not a request's id, which is 8 hex digits. `killcord approvals` lists them.")
    for found in _questions(target, everywhere=True, holding=request_id):
        if found[2].id == request_id:
            return found
    raise KillcordError(
        f"no open request is called {request_id}. It may have been answered and used already. "
        "`killcord approvals` lists those that are open."
    )


def _questions(target: Target, *, everywhere: bool, holding: str = "") -> Iterator[Found]:
    from killcord.alerts.questions import open_questions

    if everywhere and not target.is_given:
        # Likeliest first: reading an agent's state is the slow part.
        agents = sorted(
            registry.agents(), key=lambda it: not os.path.exists(it[0].file("approvals", f"{holding}.json"))
        )
        for folder, known in agents:
            yield from ((folder, known.config.name, it) for it in open_questions(folder, known.config).values())
        if not os.path.exists(DEFAULT_FILE):  # An agent that ran with no home is in no list.
            return
    folder = target.folder()
    if own := enforced.read(folder):
        yield from ((folder, own.config.name, it) for it in open_questions(folder, own.config).values())
    elif target.name or target.state_dir:
        raise KillcordError(f"no such agent has run here (there is nothing in {folder.path}). Check the name.")


def _in_full(folder: StateFolder, agent: str, question: Question) -> Iterator[str]:
    from killcord.alerts.questions import content_lines
    from killcord.units import moment

    expiry = f"; expires {moment(question.expires_at)}" if question.expires_at and question.status == "pending" else ""
    yield f"{question.id}  {agent}: {plain(question.asked.kind)} {question.state}"
    yield f"  asked {moment(question.asked.at)}{expiry}"
    yield from (_GUTTER + line for line in _fit(content_lines(folder, question.asked)))
    if question.status != "pending":
        yield f"  {question.outcome}"
        return
    yield f"  {question.advice}"
    width = 38 if question.asked.retry else 8  # So that the two commands line up.
    yield f"  {question.choice(approve=True) + ':':{width}} killcord approve {question.id}"
    yield f"  {question.choice(approve=False) + ':':{width}} killcord reject {question.id} [REASON]"


def _fit(lines: list[str]) -> list[str]:
    """Left to the terminal, a padded line could wrap into one that looks like ours."""
    if not sys.stdout.isatty():
        return lines
    import shutil

    from rich.cells import chop_cells

    width = max(10, shutil.get_terminal_size().columns - len(_GUTTER))
    return [piece for line in lines for piece in chop_cells(line, width) or [""]]
