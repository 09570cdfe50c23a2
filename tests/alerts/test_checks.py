"""What `init` and `check` are built on."""

import logging
import os

import pytest

from killcord.alerts import checks
from killcord.config.load import load
from killcord.errors import KillcordError
from telegram_server import OWNER


@pytest.fixture
def config(rig, telegram, monkeypatch):
    for name in list(os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(rig.home))
    yield lambda: load(str(rig.work / "killcord.toml"))
    logging.disable(logging.NOTSET)


def test_the_chat_is_the_one_that_sent_the_code(config, telegram):
    settings = config().telegram
    assert checks.bot_name(settings) == "test_bot"
    telegram.say("/start", user=666, chat=666)
    with pytest.raises(KillcordError, match="no message with c0de"):
        checks.find_chat(settings, "c0de", 0.01)
    telegram.say("/start@test_bot c0de", chat=-100)
    assert checks.find_chat(settings, "c0de") == checks.Chat(-100, "Ops", True, OWNER)


@pytest.mark.parametrize("saved", ["\ufeff{}\r\n", ' "{}" ', "# my bot, 12:30\nTELEGRAM_BOT_TOKEN={}\n", "bot{}"])
def test_a_token_file_as_people_save_it(rig, config, telegram, saved):
    (rig.root / "token").write_text(saved.format(telegram.token))
    assert checks.problems(config()) == []
    assert checks.send_test(config()) == [("Telegram", "")]


def test_a_test_message_reports_each_channel(rig, config, telegram):
    (rig.work / "urls").write_text(f"json://{telegram.url.removeprefix('http://')}/hook\nnonesuch://secret\n")
    telegram.configure(f'[alerts]\nurls_file = "urls"\nheartbeat_url = "{telegram.url}/beat"')
    telegram.chat += 1
    results = dict(checks.send_test(config()))
    assert "Check chat_id" in results.pop("Telegram")
    assert "secret" not in results["nonesuch"]
    assert "cannot use the nonesuch URL" in results.pop("nonesuch")
    assert results == {"json": "", "heartbeat": ""}


def test_problems_are_found_without_the_network(rig, config, telegram):
    telegram.chat = -100
    telegram.configure('[alerts]\nurls_file = "urls"\n[approval]\nkind = "x"\non_answer = ["./bell"]')
    group, urls, bell = checks.problems(config())
    assert "`users`" in group
    assert "no such file" in urls
    assert "./bell" in bell
    (rig.root / "token").write_text("hunter2")
    assert "holds no bot token" in checks.problems(config())[0]
    assert not telegram.calls
