"""The commands for shell agents. Their work is in shell.py."""

import json
import re
from typing import Any

import click

import agent_shim
from killcord import shell


class _TakesCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        if cut == len(args) - 1 and not ctx.resilient_parsing:
            ctx.fail("there is no command after --.")
        ctx.obj = args[cut + 1 :]
        words = ["--wait=forever" if self._is_bare_wait(ctx, args, at) else args[at] for at in range(cut)]
        return super().parse_args(ctx, words)

    def _is_bare_wait(self, ctx: click.Context, args: list[str], at: int) -> bool:
        """Whether --wait is followed by the kind or by JSON, which click would take for its TIME."""
        following = "".join(args[at + 1 : at + 2])
        if args[at] != "--wait" or re.match(r"[-.\d]|forever$", following):
            return False
        earlier = self.make_parser(ctx).parse_args(args[:at])[0]
        return following.startswith(("{", "[")) or not isinstance(earlier.get("kind"), str)


def _seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if text == "forever" or text.isdecimal():
        return agent_shim.FOREVER if text == "forever" else float(text)
    from killcord.config.values import duration

    try:
        return duration(text)
    except ValueError as error:
        raise click.BadParameter(f"{text!r}: {error}") from None


@click.command(cls=_TakesCommand)
@click.argument("kind")
@click.argument("args", required=False, metavar="[ARGS] [-- COMMAND...]")
@click.option("-a", "--arg", "pairs", multiple=True, metavar="NAME=TEXT", help="One argument, in place of ARGS.")
@click.option("--pace", is_flag=True, help="Wait until it is allowed, at the cadence that the limits imply.")
@click.option(
    "--wait",
    is_flag=False,
    flag_value="forever",
    callback=_seconds,
    metavar="[TIME]",
    help="Wait for a person's approval: this long, such as 10m, or for as long as it takes.",
)
@click.option("--hold", callback=_seconds, metavar="TIME", help="Give up if a rule holds it for this long.")
@click.option("--key", help="Let it happen at most once for this key.")
@click.option("--check", metavar="SHELL", help="Prints yes or no: did an earlier try with this key happen?")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON, in place of the id or the reason.")
@click.pass_obj
def act(
    command: list[str],
    /,
    kind: str,
    args: str | None,
    pairs: tuple[str, ...],
    check: str | None,
    as_json: bool,
    **how: Any,
) -> int:
    """Ask before an action, from inside a supervised agent.

    ARGS is JSON or text; - reads it from standard input. With a COMMAND, runs it if that is allowed and records its
    output. Without one, prints the step's id, for `killcord done`.

    \b
      killcord act reply -a to=ada && ./reply ada
      killcord act publish --key post-17 --wait -- ./publish post-17.md

    \b
    Exit status:
      0  allowed (and COMMAND succeeded, now or before)
      1  denied                  4  done before: do not repeat it
      2  the run is stopped      5  outcome unknown: do not repeat it
      3  waiting for approval    6  COMMAND failed
      125  no supervisor, or bad usage
    """  # fmt: skip
    if check and how["key"] is None:
        raise click.UsageError("--check looks into a keyed action. Give --key too.")
    if pairs and (args is not None or not all("=" in pair for pair in pairs)):
        raise click.UsageError("give either ARGS, or -a NAME=TEXT for each argument.")
    value = _named(pairs) if pairs else shell.parse(args)
    return shell.act(kind, value, command, check=check, as_json=as_json, **how)


def _named(pairs: tuple[str, ...]) -> dict[str, str | list[str]]:
    named: dict[str, list[str]] = {}
    for name, _, text in (pair.partition("=") for pair in pairs):
        named.setdefault(name, []).append(text)
    return {name: texts if texts[1:] else texts[0] for name, texts in named.items()}


@click.command()
@click.argument("step", type=int, metavar="ID")
@click.argument("result", required=False)
@click.option("--error", is_flag=True, help="It failed.")
@click.option("--unknown", is_flag=True, help="A keyed action may or may not have happened.")
@click.option("--tokens", type=int, help="The tokens that it used.")
@click.option("--usd", metavar="DOLLARS", help="What it cost.")
def done(step: int, result: str | None, **fields: Any) -> int:
    """Report how an action ended, by the id that `act` printed.

    RESULT is text; - reads it from standard input. Loop rules tell progress from repetition by it.
    """
    return shell.done(step, result, **fields)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("signal", type=click.Choice(["lockout"], case_sensitive=False), metavar="lockout")
@click.argument("words", nargs=-1, metavar="[DETAIL]")
@click.option("--detail", help="What was seen, for the lock and the alert.")
def observe(signal: str, words: tuple[str, ...], detail: str | None) -> int:
    """Report a lockout, from inside a supervised agent. It is killed and locked at once.

    From outside the agent, use `killcord trip`.
    """
    return shell.observe(detail or " ".join(words))


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each request's whole arguments.")
def parked(as_json: bool) -> None:
    """List this agent's unused requests for approval, from inside it.

    To pick one up, run `killcord act` again with the same kind, arguments and key.
    """
    from killcord.text import plain

    with shell.supervised():
        requests = agent_shim.parked()
    if as_json:
        return click.echo(json.dumps(requests))
    for it in requests:
        fields = (it["approval"], it["status"], it["kind"], json.dumps(it.get("args")), it.get("key") or "")
        click.echo("\t".join(map(plain, fields)))
    return None
