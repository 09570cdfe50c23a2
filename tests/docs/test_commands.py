"""Every `killcord` command that the docs show is parsed by the real command line, and run where it can be."""

import itertools
import re
import shlex
import shutil
import subprocess

import click
import pytest

from killcord.cli import killcord
from pages import PAGES, blocks, prose
from rig import ROOT

BLOCKS = blocks("sh", "bash")
FOR_AGENTS = {"act", "done", "observe", "parked"}
# These need an outside service, a client or root, or never end. The tests of their own areas run them.
ONLY_PARSED = FOR_AGENTS | set(
    "--telegram --send-test --system --service --port -f --follow -w --watch dashboard otel mcp hook ID".split()
)
# Its twelve runs are enough for `calibrate`.
AGENT = """
import agent_shim
for number in range(12):
    with agent_shim.run():
        agent_shim.act("reply").done()
"""


def commands(script):
    """The arguments of each call of killcord in a piece of shell."""
    for line in script.replace("\\\n", "").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, group in itertools.groupby(lexer, lambda word: bool(re.fullmatch(r"[();<>|&]+", word))):
            words = list(itertools.dropwhile(lambda word: word in ("sudo", "env", "exec") or "=" in word, group))
            if not is_operator and words[:1] == ["killcord"]:
                yield words[1:]


def find(words):
    """The command that the first words name, and the words after those."""
    command, context = killcord, click.Context(killcord)
    while isinstance(command, click.Group) and words and re.fullmatch("[a-z]+", words[0]):
        _, command, words = command.resolve_command(context, words)
    return command, words


def put_programs(folder, *names):
    for name in names:
        (folder / name).write_text("#!/bin/sh\n")
        (folder / name).chmod(0o755)


@pytest.mark.parametrize("place", BLOCKS)
def test_a_shell_block_parses(place):
    subprocess.run(["bash", "-n"], input=BLOCKS[place], text=True, check=True)
    for words in commands(re.sub(r"\$\w+", "1", BLOCKS[place])):
        command, rest = find(words)
        command.make_context("killcord", rest, help_option_names=[])


MENTIONS = {page: prose(text) for page, text in PAGES.items()} | {
    folder: "\n".join(path.read_text() for path in (ROOT / folder).rglob(files))
    for folder, files in (("config", "*.toml"), ("supervisor", "*.py"), ("agent_shim", "*.py"))
}


@pytest.mark.parametrize("source", MENTIONS)
def test_a_command_named_in_a_sentence_or_a_message_has_those_options(source):
    for mention in re.findall(r"`killcord ([^`\n]+)`", MENTIONS[source]):
        command, rest = find(mention.split())
        options = {"--help", *(option for param in command.params for option in param.opts + param.secondary_opts)}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", re.split(r"-- ", " ".join(rest))[0])) <= options, mention


def runnable(page):
    shown = (words for place in BLOCKS if place.startswith(f"{page}:") for words in commands(BLOCKS[place]))
    return [words for words in shown if not ONLY_PARSED.intersection(words)]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page) and not page.startswith("examples")])
def test_a_pages_commands_run_in_order(rig, page):
    """The service manager and the coding clients are stand-ins that do nothing."""
    put_programs(rig.root, "systemctl", "launchctl", "claude", "codex", "gemini")
    rig.env["PATH"] = f"{rig.root}:{rig.env['PATH']}"
    rig.env |= dict.fromkeys(("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"), "http://127.0.0.1:9") | {
        "OPENAI_API_KEY": "dummy"
    }
    rig.config('command = ["python3", "bot.py"]\n[run]\nunit = "declared"')
    shutil.copy(rig.work / "killcord.toml", rig.work / "tighter.toml")
    for name in ("bot.py", "agent.py"):
        (rig.work / name).write_text(AGENT)
    assert rig.cli("run").returncode == 0
    shutil.copytree(rig.state / "journal", rig.work / "backup/bot/journal")
    for words in runnable(page):
        done = rig.cli(*words)
        assert done.returncode == 0, f"killcord {shlex.join(words)}\n{done.stdout}{done.stderr}"


def test_the_shell_agent_runs_as_shown(rig):
    (script,) = (
        BLOCKS[place] for place in BLOCKS if place.startswith("docs/shim.md") and "killcord act" in BLOCKS[place]
    )
    put_programs(rig.work, "reply", "search", "publish", "curl")
    rig.env |= {"PATH": f"{rig.work}:{rig.env['PATH']}", "url": "page"}
    done = rig.cli("run", "--", "sh", "-ec", script.replace("killcord observe", "wait; killcord observe"))
    assert (done.returncode, rig.sentinel()["rule"].partition(":")[0]) == (124, "lockout"), done.stderr
    assert {action["kind"] for action in rig.records("act")} == {"reply", "search", "publish", "fetch"}
