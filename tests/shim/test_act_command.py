"""`killcord act`, `done`, `observe` and `parked`, from real shell agents."""

import json

import pytest

from rig import wait_for

APPROVAL = '[approval]\nkind = ["publish"]\n'


def shell(rig, script):
    done = rig.cli("run", "--", "sh", "-c", script)
    return done.stdout.splitlines(), done


def test_the_status_tells_allowed_from_denied_and_pending(rig):
    rig.config(APPROVAL + '[[limit]]\nkind = "like"\nmax = 1\nper = "1h"\non_breach = "deny"')
    script = "for kind in like like publish; do killcord act $kind >/dev/null; echo $?; done; killcord act like --json"
    lines, done = shell(rig, script)
    assert lines[:3] == ["0", "1", "3"]
    assert json.loads(lines[3])["verdict"] == "deny"
    assert "waits for a person's approval" in done.stderr


def test_arguments_and_results_reach_the_journal(rig):
    shell(
        rig,
        """
        killcord done $(killcord act a '{"n": 1}') fine --tokens 7 --usd 0.25
        killcord act b -a to=ada -a to=bo -a 'text=[x] "y"=z'
        echo plain | killcord act c -
        killcord act d "$(printf 'bad \\377')"
        """,
    )
    shown = [json.loads(record["preview"]) for record in rig.records("act")]
    assert shown == [{"n": 1}, {"to": ["ada", "bo"], "text": '[x] "y"=z'}, "plain\n", "bad \\udcff"]
    [done] = rig.records("done")
    assert (done["preview"], done["tokens"], float(done["usd"])) == ('"fine"', 7, 0.25)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("act a '{n: 1}'", "not JSON"),
        ("act a --wait soon", "not a length of time"),
        ("act a --key ''", "key"),
        ("act a --check true", "--key"),
        ("act a --key k -- no-such-program", "nothing was asked"),
        ("done 999", "no step with id 999"),
    ],
)
def test_a_slip_names_its_cause_and_asks_for_nothing(rig, words, cause):
    _, done = shell(rig, f"killcord {words}")
    assert done.returncode == 125
    assert cause in done.stderr
    assert not rig.records("act")


def test_a_plain_command_line_does_not_load_click(rig):
    head = "killcord() { python -X importtime -c 'from killcord.entry import main; main()' \"$@\"; }"
    lines, done = shell(rig, f"{head}; killcord done $(killcord act a) ok; killcord act b -- echo hi")
    assert (lines, len(rig.records("done"))) == (["hi"], 2)
    assert "agent_shim" in done.stderr and " click" not in done.stderr


def test_without_a_supervisor_nothing_runs(rig):
    done = rig.cli("act", "post", "--", "touch", "posted")
    assert done.returncode == 125
    assert "killcord run" in done.stderr
    assert not (rig.work / "posted").exists()


def test_a_keyed_command_runs_once_and_its_output_is_replayed(rig):
    lines, _ = shell(
        rig,
        """
        for n in 1 2; do killcord act post --key k -- sh -c 'echo x >> posts; echo id-1'; echo $?; done
        killcord act post --key k; echo $?
        """,
    )
    assert lines == ["id-1", "0", "id-1", "0", "id-1", "4"]
    assert (rig.work / "posts").read_text() == "x\n"


@pytest.mark.parametrize(
    ("check", "status", "is_retried"), [("echo no", 0, True), ("echo yes", 0, False), ("false", 5, False)]
)
def test_a_failed_keyed_command_is_retried_only_if_the_check_says_no(rig, check, status, is_retried):
    script = f"killcord act post --key k -- false; echo $?; killcord act post --key k --check '{check}' -- touch again"
    lines, done = shell(rig, script)
    assert (lines[0], done.returncode) == ("6", status)
    assert (rig.work / "again").exists() == is_retried


def test_a_keyed_command_that_outlives_its_killed_act_is_not_run_again(rig):
    lines, _ = shell(
        rig,
        """
        mkfifo started go
        killcord act post --key k -- sh -c 'echo > started; read x < go' & act=$!
        read x < started; kill -9 $act; wait $act
        killcord act post --key k --check 'echo no' -- touch again; echo $?
        echo > go
        """,
    )
    assert lines == ["5"]
    assert not (rig.work / "again").exists()


def test_a_waiter_is_listed_and_woken_by_the_answer(rig):
    rig.config(APPROVAL)
    script = "killcord act publish hi; killcord parked > list; killcord act publish hi --wait 20s"
    agent = rig.spawn("run", "--", "sh", "-c", script)
    wait_for(lambda: rig.records("held"), "the waiter")
    approval, *rest = (rig.work / "list").read_text().split("\t")
    assert rest == ["pending", "publish", '"hi"', "\n"]
    rig.connect().ask(op="answer", approval=approval, approve=True)
    assert agent.wait(20) == 0


def test_a_keyed_result_is_recorded_though_nobody_reads_the_output_any_more(rig):
    post = "sh -c 'read x < gone; echo url'"
    script = f"mkfifo gone; killcord act post --key k -- {post} | (exec <&-; echo > gone); killcord act post --key k"
    lines, done = shell(rig, script)
    assert (lines, done.returncode) == (["url"], 4)


def test_a_bare_wait_may_stand_anywhere(rig):
    _, done = shell(rig, "killcord act --key k --wait a one; killcord act b --wait [2]; killcord act c three --wait")
    assert done.returncode == 0, done.stderr
    assert [it["kind"] + it["preview"] for it in rig.records("act")] == ['a"one"', "b[2]", 'c"three"']


def test_observe_kills_and_locks(rig):
    _, done = shell(rig, "killcord observe lockout account suspended; touch survived")
    assert done.returncode == 124
    assert "account suspended" in rig.sentinel()["reason"]
    assert not (rig.work / "survived").exists()
