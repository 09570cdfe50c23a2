"""What holds across all commands: shared options, wrong guesses and completion."""

import shutil
import subprocess
import sys

import pytest

from killcord.cli import killcord
from rig import need

ABOUT_ONE_AGENT = """check status log trip resume reload install uninstall calibrate replay drill approvals approve
    reject report dashboard""".split()


@pytest.mark.parametrize("name", ["demo", "init", "run", *ABOUT_ONE_AGENT])
def test_a_command_takes_a_config_and_prints_its_facts_as_json(name):
    options = {option for param in killcord.get_command(None, name).params for option in param.opts}
    assert options >= ({"-c", "--name", "--state-dir", "--json"} if name in ABOUT_ONE_AGENT else {"-c"})


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("kill", "Did you mean 'trip'?"),
        ("unlock", "Did you mean 'resume'?"),
        ("logs", "Did you mean 'log'?"),
        ("resume bot", "killcord resume --name AGENT"),
        ("-c killcord.toml status", "Options go after the command"),
        ("init -c killcord.toml/inner.toml", "cannot use"),
    ],
)
def test_a_wrong_guess_is_told_what_to_type(rig, typed, hint):
    done = rig.cli(*typed.split())
    assert (done.returncode, done.stdout) == (125, "")
    assert hint in done.stderr


COMPLETE = {
    "bash": """eval "$(killcord completion bash)"
        complete() { COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            _killcord_completion killcord; echo "${COMPREPLY[@]}"; }""",
    "zsh": """autoload -U compinit; compinit -uD; eval "$(killcord completion zsh)"
        compadd() { print -l -- "${(P@)@[-1]}"; }; _describe() { print -l -- "${(P@)@[3]}" | cut -d: -f1; }
        complete() { words=(${=1}); CURRENT=$#words; $_comps[killcord]; }""",
    "fish": "killcord completion fish | source",
}
TYPED = {"res": "resume", "init soc": "social-bot", "resume --res": "--reset", "status --name b": "bot"}


@pytest.mark.parametrize("shell", COMPLETE)
def test_completion_works_in_the_real_shell(rig, shell):
    need(shutil.which(shell) and (shell, sys.platform) != ("bash", "darwin"), f"a recent {shell} is not installed")
    assert rig.cli("run", "--", "true").returncode == 0
    ask = "complete --do-complete 'killcord {}' | cut -f1" if shell == "fish" else "complete 'killcord {}'"
    script = "\n".join([COMPLETE[shell], *map(ask.format, TYPED)])
    done = subprocess.run([shutil.which(shell), "-c", script], env=rig.env, capture_output=True, text=True)
    assert done.stdout.split() == list(TYPED.values()), done.stderr
