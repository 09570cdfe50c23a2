"""The shim, for shell agents. These run once for each action, so they import little."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import agent_shim
from agent_shim import _link, _steps
from killcord.errors import KillcordError

_STATUS = {
    agent_shim.Denied: 1,
    agent_shim.Stopped: 2,
    agent_shim.Pending: 3,
    agent_shim.AlreadyDone: 4,
    agent_shim.OutcomeUnknown: 5,
}
_COMMAND_FAILED = 6
_OUTPUT_KEPT = 1 << 20


class _TakesCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        if cut == len(args) - 1 and not ctx.resilient_parsing:
            ctx.fail("there is no command after --.")
        ctx.obj = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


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


def _value(text: str | None) -> Any:
    """What starts like a JSON object or list must be one, so that a slip of quoting is not taken for text."""
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="backslashreplace")
    if text is None or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KillcordError(f"ARGS is not JSON: {error}. For any text, use -a NAME=TEXT.") from None


def _print(value: object) -> None:
    if value is not None:
        click.echo(value if isinstance(value, str) else json.dumps(value), nl=not str(value).endswith("\n"))


@contextmanager
def _supervised() -> Iterator[None]:
    try:
        yield
    except (agent_shim.NoSupervisor, agent_shim.BadRequest) as error:
        raise KillcordError(str(error).partition(", or in a unit test")[0]) from None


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
    if command:
        import shutil

        if not shutil.which(command[0]):  # Found out later, this would use up an approval and leave a key unknown.
            raise KillcordError(f"{command[0]!r} is not a program that can be run, so nothing was asked.")
    look = (lambda: _run_check(check)) if check else None
    step = agent_shim.step(kind, _arguments(args, pairs, command), check=look, **how)
    with _supervised():
        try:
            step.__enter__()
        except (agent_shim.Refused, agent_shim.Stopped) as refusal:
            return _tell(refusal, as_json, has_command=bool(command))
        if as_json:
            click.echo(json.dumps({"verdict": "allow", "id": step.id}))
        elif not command:
            click.echo(step.id)
        return _run(command, step) if command else 0


def _arguments(args: str | None, pairs: tuple[str, ...], command: list[str]) -> object:
    if pairs and (args is not None or not all("=" in pair for pair in pairs)):
        raise click.UsageError("give either ARGS, or -a NAME=TEXT for each argument.")
    named: dict[str, list[str]] = {}
    for name, _, text in (pair.partition("=") for pair in pairs):
        named.setdefault(name, []).append(text)
    value = {name: texts if texts[1:] else texts[0] for name, texts in named.items()} or _value(args)
    if not command:
        return value
    return {"command": command} if value is None else {"command": command, "args": value}


def _tell(refusal: BaseException, as_json: bool, *, has_command: bool) -> int:
    reply = refusal.__dict__
    if as_json:
        click.echo(json.dumps(reply | {"reason": str(refusal)}))
    else:
        from killcord.text import plain

        click.echo(f"killcord: {plain(str(refusal))}", err=True)
        _print(reply.get("result"))
    if has_command and isinstance(refusal, agent_shim.AlreadyDone):
        return _COMMAND_FAILED if refusal.error else 0
    return _STATUS[type(refusal)]


def _run(command: list[str], step: agent_shim.Step) -> int:
    import subprocess
    import zlib

    kept, size, checksum = bytearray(), 0, 0
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, close_fds=False) as process:
            while process.stdout and (chunk := process.stdout.read(65536)):
                sys.stdout.buffer.write(chunk)
                sys.stdout.buffer.flush()
                kept += chunk[: _OUTPUT_KEPT - len(kept)]
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    except BaseException as error:
        step.__exit__(None, error, None)
        raise
    output = kept.decode(errors="backslashreplace") + f"… ({size:,} bytes, CRC {checksum:x})" * (size > len(kept))
    if not process.returncode:
        step.done(output or None)
        return 0
    step.__exit__(None, ChildProcessError(f"status {process.returncode}: {output}"), None)
    click.echo(f"killcord: the command failed with status {process.returncode}.", err=True)
    return _COMMAND_FAILED


def _run_check(check: str) -> bool | None:
    """Words, not a status: a broken check also exits 1, and that must not read as "it did not happen"."""
    import subprocess

    answer = subprocess.run(check, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    return None if answer.returncode else {b"yes": True, b"no": False}.get(answer.stdout.strip().lower())


@click.command()
@click.argument("step", type=int, metavar="ID")
@click.argument("result", required=False)
@click.option("--error", is_flag=True, help="It failed.")
@click.option("--unknown", is_flag=True, help="A keyed action may or may not have happened.")
@click.option("--tokens", type=int, help="The tokens that it used.")
@click.option("--usd", metavar="DOLLARS", help="What it cost.")
def done(step: int, result: str | None, **fields: Any) -> None:
    """Report how an action ended, by the id that `act` printed.

    RESULT is text; - reads it from standard input. Loop rules tell progress from repetition by it.
    """
    if result is not None:
        fields["result"] = sys.stdin.buffer.read().decode(errors="backslashreplace") if result == "-" else result
    with _supervised():
        reply = _link.ask(_steps.sendable({"op": "done", "id": step, **fields}))
    if "error" in reply:
        raise KillcordError(reply["error"])


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("signal", type=click.Choice(["lockout"], case_sensitive=False), metavar="lockout")
@click.argument("words", nargs=-1, metavar="[DETAIL]")
@click.option("--detail", help="What was seen, for the sentinel and the alert.")
def observe(signal: str, words: tuple[str, ...], detail: str | None) -> int:
    """Report a lockout, from inside a supervised agent. It is killed and locked at once.

    From outside the agent, use `killcord trip`.
    """
    with _supervised():
        try:
            agent_shim.lockout(detail or " ".join(words) or None)
        except agent_shim.Stopped:
            return 0


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each request's whole arguments.")
def parked(as_json: bool) -> None:
    """List this agent's unused requests for approval, from inside it.

    To pick one up, run `killcord act` again with the same kind, arguments and key.
    """
    from killcord.text import plain

    with _supervised():
        requests = agent_shim.parked()
    if as_json:
        return click.echo(json.dumps(requests))
    for it in requests:
        fields = (it["approval"], it["status"], it["kind"], json.dumps(it.get("args")), it.get("key") or "")
        click.echo("\t".join(map(plain, fields)))
    return None
