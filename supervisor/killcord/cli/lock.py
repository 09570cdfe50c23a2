import click

from killcord import protocol
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.errors import KillcordError
from killcord.store import registry


@click.command()
@targeted
@json_option
@click.option("--reason", help="Why, for the lock and the alert.")
@click.argument("words", nargs=-1, metavar="[REASON]")
def trip(target: Target, as_json: bool, reason: str | None, words: tuple[str, ...]) -> None:
    """Kill the agent now, and lock it."""
    if len(words) == 1 and not target.is_given:
        _refuse_a_name(words[0], target)
    reply = target.send(protocol.Trip(click.format_filename(reason or " ".join(words)) or "tripped by hand"))
    if as_json:
        return echo_json(reply)
    if trouble := reply.get("fleet_trouble"):
        click.echo(f"Only this host is locked for now, because {trouble}.", err=True)
    name = target.config().name
    done = f"Killed and locked {name}" if reply["running"] else f"Locked {name}"
    done = f"{name} was locked already" if reply["was_locked"] else done
    return click.echo(f"{done}. To let it start again: {target.folder().command('resume')}")


def _refuse_a_name(word: str, target: Target) -> None:
    """Taken as a reason, it would lock this folder's agent while the one that was meant ran on."""
    named = [folder for folder, found in registry.agents() if found.config.name == word]
    if named and target.folder().path not in [folder.path for folder in named]:
        raise KillcordError(
            f"{word} is another agent's name, so nothing was tripped. To trip it: killcord trip --name {word}\n"
            f"To trip this folder's agent with that as the reason: killcord trip --reason {word}"
        )


@click.command()
@targeted
@json_option
@click.option("--reset", is_flag=True, help="Also empty every limit's window, granting a fresh budget.")
def resume(target: Target, as_json: bool, reset: bool) -> None:
    """Lift the lock, so that the agent may start again.

    The counters stand unless you pass --reset. Deleting the lock file (ACCOUNT_LOCKED.json) does the same.
    """
    reply = target.send(protocol.Resume(reset))
    if as_json:
        return echo_json(reply)
    name = target.config().name
    budget = "Every limit has a fresh budget." if reset else "The counters stand; --reset grants a fresh budget."
    if not reply["was_locked"]:
        return click.echo(f"{name} was not locked. {budget}")
    return click.echo(f"Resumed {name}: {'it is starting' if reply['running'] else 'it may start'}. {budget}")
