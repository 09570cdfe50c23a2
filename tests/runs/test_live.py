"""Runs, timers and loops, with real agents under the real supervisor."""

import json

from rig import is_alive, wait_for


def test_a_timer_kills_a_hung_agent_and_the_report_names_the_call(rig):
    rig.config('run.call_time_by_kind = {fetch = "200ms"}')
    done = rig.run("""
        ask = connect()
        ask(op="done", id=ask(op="act", kind="read", args={"file": "a.txt"})["id"], result="contents")
        ready(); ask(op="act", kind="fetch", args="https://example.com/slow"); time.sleep(29)
    """)
    assert done.returncode == 124
    assert not is_alive(rig.pid())
    assert 'last completed: read {"file":"a.txt"} -> "contents"' in done.stderr
    assert 'begun, not finished: fetch "https://example.com/slow"' in done.stderr
    for report in (rig.sentinel()["report"], rig.records("end")[0]["report"]):
        assert (report["outcome"], report["rule"], report["limit"]) == ("tripped", "run:call_time", 0.2)


def test_a_scheduled_job_is_stopped_without_a_lock_and_may_run_again(rig):
    rig.config('run = {time = "200ms", on_breach = "stop"}')
    assert [rig.run("time.sleep(29)").returncode for _ in range(2)] == [124, 124]
    assert rig.sentinel() is None
    assert [end["report"]["outcome"] for end in rig.records("end")] == ["stopped"] * 2


def test_a_held_action_uses_none_of_the_runs_time(rig):
    rig.config('limit = {max = 1, per = "2s", on_breach = "wait"}\nrun = {unit = "declared", time = "1500ms"}')
    done = rig.run("""
        ask = connect(); run = ask(op="begin")["run"]
        print([ask(op="act", kind="post", run=run)["verdict"] for _ in range(2)])
        print(ask(op="end", run=run)["report"]["outcome"])
    """)
    assert done.stdout == "['allow', 'allow']\nfinished\n"


def test_the_3am_loop_stops_each_conversation_and_then_locks_the_server(rig):
    done = rig.run("""
        import agent_shim
        for conversation in range(300):
            try:
                with agent_shim.run(f"customer {conversation}"):
                    for spelling in range(1000):
                        try:
                            agent_shim.act("get_usage", {"date": f"2027-01-02 #{spelling}"}).done([])
                        except agent_shim.Denied as refusal:
                            print(refusal, flush=True)
            except agent_shim.Stopped:
                pass
    """)
    assert done.returncode == 124
    assert done.stdout.count("Do not try more variations") == 11
    assert len(rig.records("act")) == 11 * 9
    assert "get_usage returned nothing 9 times in a row" in rig.sentinel()["reason"]


def test_a_paused_budget_holds_a_new_run_until_a_person_resets_it(rig):
    rig.config('limit = {count = "usd", max = 1, per = "24h", on_breach = "pause"}\nrun = {unit = "declared", usd = 5}')
    rig.start()
    working, waiting = rig.connect(), rig.connect()
    run = working.ask(op="begin")["run"]
    working.ask(op="done", id=working.ask(op="turn", run=run)["id"], usd=1.1)
    waiting.send(op="begin")
    wait_for(lambda: rig.records("held"), "the hold")
    working.ask(op="done", id=working.ask(op="turn", run=run)["id"], usd=2.2)
    report = working.ask(op="end", run=run)["report"]
    assert (report["outcome"], json.dumps(report["usd"])) == ("finished", "3.3")
    wait_for(lambda: "paused: $1.10" in rig.output(), "the warning")
    rig.cli("resume", "--reset")
    assert "run" in waiting.read()
