import os
import re
import shlex
import sys

import click

from killcord.errors import EXIT_LOCKED, KillcordError

_CONFIG = """\
name = "bot"
limit = [{ max = 5, per = "24h" }]
"""

# The alarm ends it even if killcord does not.
_RUNAWAY_BOT = """\
import os, signal, time
import agent_shim

signal.signal(signal.SIGTERM, signal.SIG_IGN)
is_helper = os.fork() == 0
signal.alarm(20)
if is_helper:
    os.setsid()
    signal.pause()
for number in range(1, 1000):
    try:
        agent_shim.act("reply")
        print(f"bot: sent reply {number}", flush=True)
    except BaseException:
        pass
    time.sleep(0.1)
"""

_MENDED_BOT = """\
import agent_shim

agent_shim.act("reply")
print("bot: sent one reply, and finished")
"""


@click.command()
@click.option("-c", "--config", "file", metavar="FILE", help="End by saying how to rehearse this config.")
def demo(file: str | None) -> None:
    """Watch a runaway bot get killed and stay down.

    It takes seconds, needs no network or keys, and leaves nothing behind.
    """
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory(prefix="killcord-demo-") as scratch:
        work = Path(scratch, "bot")
        work.mkdir()
        (work / "killcord.toml").write_text(_CONFIG)
        (work / "bot.py").write_text(_RUNAWAY_BOT)
        _narrate("This bot may send 5 replies a day. It loops, swallows errors, ignores SIGTERM and hides a helper.")
        _show(scratch, "run -- python bot.py", EXIT_LOCKED)
        _narrate("\nThe sixth reply was never sent, and the helper is dead too. Now a crash loop starts it again.")
        _show(scratch, "run -- python bot.py", EXIT_LOCKED)
        _narrate("\nA person fixes the bot, and clips the cord back on.")
        (work / "bot.py").write_text(_MENDED_BOT)
        _show(scratch, "resume --reset", 0)
        _show(scratch, "run -- python bot.py", 0)
    if file:
        _narrate(f"\nThat was the demo's own config. To see your bounds fire: killcord drill -c {shlex.quote(file)}")


def _narrate(text: str) -> None:
    click.secho(re.sub(r"(?m)^(?=.)", "# ", text), fg="cyan")


def _show(scratch: str, words: str, expected: int) -> None:
    """Runs the real command, and stops the story if it does not go as told."""
    import select
    import subprocess

    click.secho(f"$ killcord {words}", bold=True)
    args = [sys.executable if word == "python" else word for word in words.split()]
    # Every process of the agent inherits this pipe, so its end shows that all are dead.
    alive, inherited = os.pipe()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "killcord", *args],
        cwd=os.path.join(scratch, "bot"),
        env={"PATH": os.defpath, "HOME": os.path.join(scratch, "home"), "PYTHONUTF8": "1"}
        | {name: os.environ[name] for name in ("TZ", "PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[inherited],
        encoding="utf-8",
    ) as process:
        os.close(inherited)
        skipped = []
        for line in process.stdout or ():
            if line.startswith(("  ", "killcord: guarding")) and "stays down" not in line:
                skipped.append(line)  # The list of bounds and the stop report would bury the story.
            else:
                click.secho(line.rstrip(), fg="red" if "LOCKED" in line else None)
    all_dead = select.select([alive], [], [], 2)[0]
    os.close(alive)
    if process.returncode != expected or not all_dead:
        what = f"exited {process.returncode}, not {expected}" if all_dead else "left a process alive"
        raise KillcordError(f"{''.join(skipped)}the demo {what}. Do not rely on killcord here until you know why.")
