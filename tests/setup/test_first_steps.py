"""`demo`, `init` and `check`."""

import os
import pty
import re
import subprocess

import pytest

from killcord.cli.init import PRESETS
from pages import blocks
from rig import ROOT, wait_for
from telegram_server import TelegramServer


@pytest.fixture
def config(rig):
    """The path of a config that is not there yet."""
    (rig.work / "killcord.toml").unlink()
    return rig.work / "killcord.toml"


def test_the_demo_tells_its_story_and_leaves_nothing(rig):
    (rig.root / "tmp").mkdir()
    done = rig.cli("demo", env=rig.env | {"TMPDIR": str(rig.root / "tmp")})
    assert done.returncode == 0, done.stderr
    assert re.findall(r"sent reply (\d+)", done.stdout) == list("12345")
    assert re.search(r"(?s)reply 5.*LOCKED.*\$ killcord run.*LOCKED.*Resumed.*finished", done.stdout)
    assert len(done.stdout.splitlines()) <= 25
    (shown,) = (block for place, block in blocks("console").items() if place.startswith("README"))
    # The warning and the reply that it is about come from two processes, in either order.
    assert set(shown.splitlines()) <= set(done.stdout.splitlines()), "the README's excerpt is out of date"
    assert [*rig.home.iterdir(), *(rig.root / "tmp").iterdir()] == []


def test_a_report_rounds_its_dollars_and_tells_a_model_from_a_tool(rig):
    rig.config("proxy = false\n[run]\nusd = 5")
    done = rig.run("ask = connect(); ask(op='done', id=ask(op='turn', model='sonnet')['id'], usd=90.427263)")
    assert "1 turn, $90.43\n" in done.stderr
    assert "last completed: model call sonnet\n" in done.stderr


def test_every_shipped_preset_is_offered():
    assert {path.stem for path in (ROOT / "config").iterdir()} == set(PRESETS)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_keeps_its_comments_and_checks_clean(rig, config, preset):
    assert rig.cli("init", preset, "--name", "mine", "--", "echo", 'a "b"', "--force").returncode == 0
    comments = re.findall(r"# .*", (ROOT / "config" / f"{preset}.toml").read_text())
    assert re.findall(r"# .*", config.read_text()) == comments
    checked = rig.json("check")
    assert (checked["name"], checked["commands"], checked["warnings"]) == ("mine", ["echo 'a \"b\"' --force"], [])


@pytest.mark.parametrize("preset", PRESETS)
def test_what_a_preset_offers_in_comments_is_valid_too(rig, config, preset):
    text = (ROOT / "config" / f"{preset}.toml").read_text()
    config.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", text))
    assert rig.cli("check").returncode == 0


def test_the_coding_preset_asks_before_a_push_and_only_then(rig, config):
    rig.cli("init", "coding-agent", "--name", "bot")
    config.write_text("proxy = false\n" + config.read_text())
    pushes = ["git push", "cd x && git -C y push origin main", "git -c a=b --no-pager push -f", "sh -c 'git  push'"]
    others = ["git status", "git stash push", "git commit -m 'add push support'", "git log; echo push"]
    source = f"""
        ask = connect()
        for command in {pushes + others}:
            print(ask(op="act", kind="Bash", args=dict(command=command))["verdict"])
    """
    assert rig.run(source).stdout.split() == ["pending"] * len(pushes) + ["allow"] * len(others)


def test_init_never_loses_a_file(rig, config):
    config.write_text("# mine")
    done = rig.cli("init")
    assert (done.returncode, config.read_text()) == (125, "# mine")
    assert "--force" in done.stderr
    assert rig.cli("init", "--force", "--name", "bad name").returncode == 125
    for _ in range(2):
        assert "the service preset" in rig.cli("init", "--force").stdout
    assert sorted(os.listdir(rig.work)) == ["killcord.toml", "killcord.toml.old", "killcord.toml.old1"]
    assert (rig.work / "killcord.toml.old").read_text() == "# mine"


def test_a_mistyped_preset_writes_nothing(rig, config):
    done = rig.cli("init", "socail-bot")
    assert (done.returncode, config.exists()) == (125, False)
    assert "social-bot" in done.stderr


def test_at_a_terminal_init_asks(rig, config):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"1\n")
    done = rig.cli("init", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert "the social-bot preset" in done.stdout


@pytest.mark.parametrize("is_new", [True, False])
def test_init_finds_the_telegram_chat_and_check_sends_to_it(rig, is_new):
    path = rig.work / ("new.toml" if is_new else "killcord.toml")
    rig.config('# mine\n[[limit]]\nmax = 5\nper = "1h"\n')
    with TelegramServer() as server:
        init = ["init", "-c", path, "--telegram", "--api-url", server.url]
        token = rig.home / ".config/killcord/telegram.token"
        assert "no bot token" in rig.cli(*init).stderr
        assert rig.cli(*init, input="1234567:" + "x" * 35).returncode == 125
        assert (token.exists(), path.exists()) == (False, not is_new)

        process = rig.spawn(*init, stdin=subprocess.PIPE)
        with process.stdin:
            process.stdin.write(f" {server.token}\r\n".encode())
        server.say("/start " + wait_for(lambda: re.search(r"\?start=(\w+) ", rig.output()), "the link")[1])
        assert process.wait(25) == 0, rig.output()
        assert (token.read_text(), token.stat().st_mode & 0o777) == (server.token + "\n", 0o600)
        assert f"chat_id = {server.chat}" in path.read_text()
        assert is_new or "# mine\n[[limit]]\nmax = 5" in path.read_text()
        assert server.token not in path.read_text() + rig.output()

        before = len(server.messages)
        assert [test["error"] for test in rig.json("check", "-c", path, "--send-test")["test_alerts"]] == [None]
        assert len(server.messages) == before + 1
        token.write_text("1234567:" + "x" * 35)
        done = rig.cli("check", "-c", path, "--send-test")
        assert (done.returncode, "FAILED" in done.stdout) == (125, True)


def test_check_gives_plain_words_and_changes_nothing(rig):
    rig.config('[[limit]]\nmax = 150\nper = "1 day"\nkind = "reply"')
    done = rig.cli("check")
    assert (done.returncode, rig.state.exists()) == (0, False)
    assert "at most 150 actions of kind reply in 24h, then kill and lock" in done.stdout
    assert "no alert channel" in rig.cli("check", "--send-test").stderr


def test_check_without_a_config_says_how_to_get_one(rig, config):
    done = rig.cli("check")
    assert (done.returncode, "killcord init" in done.stderr) == (125, True)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('command = ["no-such-program"]', "not on your PATH"),
        ('command = ["python bot.py"]', "each word in its own quotes"),
        ('command = ["./killcord.toml"]', "chmod +x"),
        ('command = "python bot.py"', "bot.py does not exist"),
        ("proxy = false\n[run]\nusd = 5", "nothing feeds the bounds on usd"),
        ('command = ["python3", "~/bot.py"]', "write the full path"),
        ('user = "no-such-user"', "there is no user"),
        ('[approval]\nkind = "git push"', "goes in `match`"),
        ("", "sets no bound"),
        ("observe_only = true", "only warn"),
        ("[[lockout]]\nmatch = 'x'\nfile = 'bot.log'", "bot.log is not there"),
        ("[[lockout]]\nmatch = 'locked (code 326)'", "only group"),
        ('[telegram]\nchat_id = 1\napi_url = "http://127.0.0.1:9"', "telegram.token"),
    ],
)
def test_check_warns(rig, text, warning):
    rig.config(text)
    assert warning in " ".join(rig.json("check")["warnings"])


def test_check_warns_of_a_bot_that_reports_nothing(rig, config):
    rig.cli("init", "social-bot")
    (rig.work / "bot.py").write_text("print('posting')")
    (warning,) = rig.json("check")["warnings"]
    assert "nothing will feed the limits on actions." in warning
    (rig.work / "bot.py").write_text("import agent_shim")
    assert rig.json("check")["warnings"] == []


def test_check_believes_a_script_that_reports_its_own_turns(rig):
    rig.config('command = ["python3", "bot.py"]\nproxy = false\n[run]\nusd = 5')
    (rig.work / "bot.py").write_text("with agent_shim.turn(): ...")
    assert rig.json("check")["warnings"] == []


def test_check_knows_what_is_in_force_and_what_fed_it(rig):
    limit = '[[limit]]\nkind = "replly"\nper = "1h"\nmax = '
    rig.config(limit + "5")
    rig.run("connect()(op='act', kind='reply')", "--max-time", "1h")
    checked = rig.json("check")
    assert checked["differences"] == []
    assert "Kinds seen: reply" in checked["warnings"][0]
    rig.config(limit + "9")
    assert [line[:11] for line in rig.json("check")["differences"]] == ["- at most 5", "+ at most 9"]
    assert "killcord reload" in rig.cli("check").stdout
    rig.cli("reload")
    assert rig.json("check")["differences"] == []
    rig.config(limit + "'many'")
    assert rig.cli("check").returncode == 125
