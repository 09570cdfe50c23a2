"""Answering from Telegram: the real python-telegram-bot against a stand-in for the Bot API."""

import json

from rig import wait_for
from telegram_server import OWNER, ApiError, buttons

APPROVAL = '[approval]\nkind = "publish"\n'
STRANGER = 666


def ask(rig, telegram, args="hello", client=None, **fields):
    """Returns the request's id and its message."""
    approval = (client or rig.connect()).act("publish", args=args, **fields)["approval"]
    found = wait_for(lambda: [it for it in telegram.messages if it.get("text", "").startswith(f"Request {approval}")])
    return approval, found[0]


def settle(telegram):
    wait_for(lambda: not telegram.updates, "every update to be confirmed")


def test_one_message_a_request_and_only_the_owners_press_counts_and_only_once(rig, telegram):
    telegram.configure(APPROVAL)
    rig.start()
    client = rig.connect()
    approval, card = ask(rig, telegram, {"text": "line 1\nline 2"})
    assert "line 1\n    line 2" in card["text"]
    telegram.press(card, "Approve", user=STRANGER)
    telegram.press(card | {"chat": {"id": STRANGER, "type": "private"}}, "Approve")
    telegram.press(card, "", data="approve:00000000")
    telegram.press(card, "", data="nonsense")
    telegram.say(f"approve {approval}", user=STRANGER, chat=STRANGER)
    telegram.say("/stop")
    settle(telegram)
    assert client.act("publish", args={"text": "line 1\nline 2"})["approval"] == approval
    recorded_first = []
    telegram.faults["answerCallbackQuery"] = [lambda _: recorded_first.append(rig.records("answered"))]
    before = dict(card)
    telegram.press(before, "Approve")
    assert client.act("publish", args={"text": "line 1\nline 2"}, wait=20)["verdict"] == "allow"
    telegram.press(before, "Approve")
    wait_for(lambda: "Approved" in card["text"] and not buttons(card))
    wait_for(lambda: not telegram.polling, "polling to stop")
    assert wait_for(lambda: recorded_first)[0][0]["by"] == f"telegram:{OWNER}"
    assert len(telegram.messages) == 1
    ask(rig, telegram, {"text": "line 1\nline 2"})
    settle(telegram)
    assert len(rig.records("answered")) == 1
    assert all(it["allowed_updates"] == ["message", "callback_query"] for m, it in telegram.calls if m == "getUpdates")


def test_typed_replies_count_only_when_they_are_plain(rig, telegram):
    telegram.configure(APPROVAL)
    rig.start()
    client = rig.connect()
    (first, card), (second, other) = ask(rig, telegram, 1), ask(rig, telegram, 2)
    unclear = ["approve if you fix the title", "yes?", "no problem", f"approve {second}"]
    for text in unclear:
        telegram.say(text, reply_to=card)
    telegram.say("approve")
    telegram.say(f"approve {first}", forward_origin={"type": "hidden_user", "date": 1, "sender_user_name": "x"})
    settle(telegram)
    assert not rig.records("answered")
    assert len(telegram.texts("not taken as an answer")) == len(unclear) + 1
    telegram.say("Reject: too rude", reply_to=card)
    telegram.say(f" Approve {second.upper()}")
    assert client.act("publish", args=1, wait=20)["reason"].startswith("A person rejected this: too rude")
    assert client.act("publish", args=2, wait=20)["verdict"] == "allow"
    wait_for(lambda: "too rude" in card["text"] and "Approved" in other["text"])


def test_a_reply_typed_while_nothing_runs_is_read_at_the_next_start(rig, telegram):
    telegram.configure(APPROVAL)
    process = rig.start()
    _, card = ask(rig, telegram)
    assert buttons(card)
    process.terminate()
    process.wait(20)
    assert "Reply to this message" in card["text"]
    assert not buttons(card)
    process = rig.start()
    wait_for(lambda: buttons(card))
    process.kill()
    wait_for(lambda: not buttons(card))
    rig.cli("resume")
    telegram.say("approve", reply_to=card, age=20 * 3600)
    rig.run("pass")  # Over before a poll could begin.
    assert [it["status"] for it in rig.json("approvals")] == ["approved"]
    assert len(telegram.texts("needs approval")) == 1


def test_long_content_comes_whole_as_a_file_before_any_button(rig, telegram):
    telegram.configure(APPROVAL)
    rig.start()
    text = "😀" * 2100 + " THE END"
    _, card = ask(rig, telegram, text)
    assert text in telegram.messages[0]["data"]
    assert telegram.messages[0]["document"]["file_name"] in card["text"]
    telegram.faults["sendDocument"] = [ApiError(400, "Bad Request: not enough rights to send documents")]
    _, unshown = ask(rig, telegram, text + "!")
    assert not buttons(unshown)
    assert "Answer in a terminal" in unshown["text"]


def test_an_unknown_outcome_says_what_each_answer_does(rig, telegram):
    rig.start()
    client = rig.connect()
    client.ask(op="done", id=client.act("publish", args="hello", key="k")["id"], unknown=True)
    assert client.act("publish", args="hello", key="k", check=True) == {"verdict": "unknown"}
    client.ask(op="resolve", key="k", happened=None)
    (card,) = wait_for(lambda: telegram.messages)
    assert "UNKNOWN OUTCOME" in card["text"].split("\n")[0]
    assert '\nhello\n(once-only key: "k")' in card["text"]
    telegram.say("yes", reply_to=card)
    wait_for(lambda: telegram.texts("could each mean either"))
    telegram.press(card, "It happened", age=60)  # Too late for a toast, and still an answer.
    assert "not to be tried again" in client.act("publish", key="k", wait=20)["reason"]
    wait_for(lambda: "never be tried again" in card["text"])


def test_a_conflict_makes_it_send_only_and_it_says_why(rig, telegram):
    telegram.configure(APPROVAL)
    telegram.webhook = True
    rig.start()
    approval, card = ask(rig, telegram)
    wait_for(lambda: "another program" in card["text"] and telegram.texts("send-only"))
    assert not buttons(card)
    assert "send-only" in rig.output()
    rig.cli("approve", approval)
    wait_for(lambda: "Approved" in card["text"])
    ask(rig, telegram, "more")
    assert telegram.count("getUpdates") == 1
    assert not telegram.count("deleteWebhook")


def test_polling_outlasts_an_outage_and_a_group_needs_its_users_listed(rig, telegram):
    telegram.chat = -100
    telegram.configure(f"users = [{OWNER}]\n" + APPROVAL)
    telegram.faults["getUpdates"] = [ApiError(502, "Bad Gateway"), ApiError(429, "Too Many Requests", retry_after=1)]
    rig.start()
    _, card = ask(rig, telegram)
    telegram.press(card, "Approve", user=STRANGER)
    telegram.press(card, "Reject")
    assert rig.connect().act("publish", args="hello", wait=20)["status"] == "rejected"


def test_commands(rig, telegram):
    telegram.configure("commands = true\n" + APPROVAL + '[[limit]]\nmax = 50\nper = "1h"')
    telegram.say("/stop", age=3600)
    process = rig.start()
    rig.connect().act("like")
    approval, _ = ask(rig, telegram)
    for text, user in [("/stop", STRANGER), ("/stop@other_bot", OWNER), ("/status", OWNER), ("/pending", OWNER)]:
        telegram.say(text, user=user)
    settle(telegram)
    assert "NOT stopped" in telegram.texts("killcord stop")[0]
    assert "bot: running\n  1 of 50 actions in 1h" in telegram.texts("killcord status")[0]
    assert approval in telegram.texts("killcord pending")[0]
    telegram.say("/stop@test_bot it is spamming")
    assert process.wait(20) == 124
    assert "it is spamming" in rig.sentinel()["reason"]
    assert telegram.texts("stopped and locked")
    assert not telegram.updates


def test_two_agents_share_a_bot_without_taking_each_others_answers(rig, telegram):
    telegram.configure(APPROVAL)
    rig.start()
    (rig.work / "two.toml").write_text(f'name = "two"\n{telegram.settings(rig.root)}{APPROVAL}')
    _, card = ask(rig, telegram)
    wait_for(lambda: telegram.polling)
    agent = "print(json.dumps(connect()(op='act', kind='publish', wait=20)))"
    with open(rig.root / "two.out", "w") as out:
        two = rig.spawn("run", "-c", "two.toml", *rig.agent(agent, "two.py"), stdout=out)
    telegram.press(wait_for(lambda: telegram.messages[1:])[0], "Approve")
    assert two.wait(20) == 0
    assert json.loads((rig.root / "two.out").read_text())["verdict"] == "allow"
    assert buttons(card)
    assert not telegram.texts("send-only")
