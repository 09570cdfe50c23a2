"""Steps, refusals and stops. The assertions inside an agent reach the test as its exit status."""

import json
import os
import signal
import subprocess
import sys

import pytest

from rig import wait_for


def limit(most, on_breach, kind="post"):
    return f'[[limit]]\nkind = "{kind}"\nmax = {most}\nper = "1h"\non_breach = "{on_breach}"\n'


def test_it_imports_nothing_heavy(agent):
    done = agent.run("""
        light = "import sys, agent_shim; print({'asyncio', 'typing', 'inspect'} & {*sys.modules})"
        subprocess.run([sys.executable, "-S", "-c", light], check=True)
        import agent_shim.testing, agent_shim._proxy, agent_shim._tools
    """)
    assert done.stdout == "set()\n"


@pytest.mark.parametrize("socket", [{}, {"KILLCORD_SOCKET": "gone.sock"}])
def test_without_a_supervisor_it_raises_past_except_exception(rig, socket):
    source = "import agent_shim\ntry: agent_shim.act('post')\nexcept Exception: pass\nprint('carried on')"
    options = {"cwd": rig.work, "env": rig.env | socket, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", source], **options)
    assert (done.returncode, done.stdout) == (1, "")
    assert "NoSupervisor" in done.stderr


def test_every_form_is_journalled_with_its_result(rig, agent):
    agent.run("""
        @shim.guard("mail", ignore=["client"])
        def mail(client, to, cc=None):
            return "sent"
        @shim.guard("fetch")
        async def fetch(url):
            raise KeyError(url)
        async def main():
            await (await shim.act_async("a")).done_async(1)
            async with shim.step("b") as step:
                step.result = 2
            async with shim.turn("m") as turn:
                turn.spent(input_tokens=3, output_tokens=4, usd=0.1)
        shim.act("like", {"post": 7}).done("no", error=True)
        assert mail(object(), "ada") == "sent"
        raised(KeyError, asyncio.run, fetch("u"))
        asyncio.run(main())
    """)
    assert [json.loads(it["preview"]) for it in rig.records("act")[:3]] == [
        {"post": 7},
        {"to": "ada", "cc": None},
        {"url": "u"},
    ]
    *actions, turn = rig.records("done")
    assert [(json.loads(it["preview"]), it.get("error", False)) for it in actions] == [
        ("no", True),
        ("sent", False),
        ("KeyError: 'u'", True),
        (1, False),
        (2, False),
    ]
    assert (turn["model"], turn["tokens"], float(turn["usd"])) == ("m", 7, 0.1)


def test_a_cap_is_exact_across_threads_tasks_and_forks(rig, agent):
    rig.config(limit(150, "deny"))
    done = agent.run("""
        def posted():
            os.write(1, b"x")
        def work():
            try:
                while True:
                    with shim.step("post"):
                        posted()
            except shim.Denied:
                pass
        async def task():
            await shim.act_async("post")
            posted()
        async def tasks():
            await asyncio.gather(*(task() for _ in range(60)), return_exceptions=True)
        shim.act("warm")
        with shim.step("outer"):
            if not (child := os.fork()):
                work()
                sys.exit()
            threads = [threading.Thread(target=work) for _ in range(4)]
            [thread.start() for thread in threads]
            asyncio.run(tasks())
            [thread.join() for thread in threads]
            assert os.waitpid(child, 0)[1] == 0
    """)
    assert done.stdout == "x" * 150
    assert "Traceback" not in done.stderr
    assert [it["kind"] for it in rig.records("done")].count("outer") == 1


def test_tasks_refused_together_have_not_ignored_a_refusal(rig, agent):
    rig.config(limit(5, "deny"))
    agent.run("""
        async def main():
            calls = (shim.act_async("post", n) for n in range(200))
            return await asyncio.gather(*calls, return_exceptions=True)
        assert sum(isinstance(it, shim.Denied) for it in asyncio.run(main())) == 195
    """)


def test_thousands_of_tasks_share_a_few_sockets(rig, agent):
    agent.run("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        async def job(n):
            async with shim.run(), shim.step("read", n) as step:
                step.result = n
        async def main():
            await asyncio.gather(*map(job, range(1500)))
        asyncio.run(main())
    """)
    assert len({it["run"] for it in rig.records("done")}) == 1500


def test_a_held_call_delays_no_other_and_cancelling_it_charges_nothing(rig, agent):
    rig.config(limit(1, "wait"))
    process = agent.start("""
        socket.setdefaulttimeout(0.001)
        async def main():
            await shim.act_async("post")
            held = asyncio.ensure_future(shim.act_async("post"))
            while not os.path.exists("held"):
                await asyncio.sleep(0.005)
            await shim.act_async("other")
            held.cancel()
            await asyncio.wait([held])
            until("released")
            await shim.act_async("last")
        asyncio.run(main())
        raised(shim.Denied, shim.act, "post", hold=0.02)
    """)
    for event in ("held", "released"):
        wait_for(lambda event=event: rig.records(event), event)
        (rig.work / event).touch()
    agent.finishes(process)
    assert [it["kind"] for it in rig.records("act")] == ["post", "other", "last"]


def test_an_interrupted_call_leaves_no_reply_for_the_next(rig, agent):
    rig.config('[approval]\nkind = ["publish"]\n' + limit(0, "deny"))
    process = agent.start("""
        def interrupt(*_):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, interrupt)
        ready()
        raised(TimeoutError, shim.act, "publish", wait=shim.FOREVER)
        ready("interrupted")
        until("approved")
        raised(shim.Denied, shim.act, "post")
    """)
    wait_for(lambda: rig.records("held"), "the wait")
    os.kill(rig.pid(), signal.SIGUSR1)
    rig.pid("interrupted")
    rig.connect().ask(op="answer", approval=rig.records("asked")[0]["approval"], approve=True)
    (rig.work / "approved").touch()
    agent.finishes(process)


def test_what_a_cancelled_task_was_granted_does_not_stay_open(rig, agent):
    process = agent.start("""
        async def main():
            for asking in (shim.act_async("post"), shim.run("job").__aenter__()):
                task = asyncio.ensure_future(asking)
                await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled()
        asyncio.run(main())
        until("closed")
    """)
    wait_for(lambda: rig.records("done") and rig.records("end"), "the step and the run to end")
    (rig.work / "closed").touch()
    agent.finishes(process)


def test_a_loop_is_refused_with_a_reason_but_writes_that_return_nothing_are_not(rig, agent):
    agent.run("""
        save = shim.guard("save")(lambda n: None)
        for n in range(40):
            save(n)
        search = shim.guard("search")(lambda q: "same")
        search("a"), search("a")
        denial = raised(shim.Denied, search, "a")
        assert isinstance(denial, Exception) and denial.rule == "loop" and len(denial.reason) > 20
    """)


def test_identical_steps_in_flight_together_are_no_loop(agent):
    agent.run("""
        together = threading.Barrier(8)
        @shim.guard("sample")
        def sample(prompt):
            return together.wait(10)
        assert sorted(concurrent.futures.ThreadPoolExecutor(8).map(sample, ["a poem"] * 8)) == list(range(8))
        shim.act("like", "same"), shim.act("like", "same")
        raised(shim.Denied, shim.act, "like", "same")
    """)


def test_calls_that_keep_timing_out_are_failures(agent):
    agent.run("""
        @shim.guard("fetch")
        async def fetch(page):
            asyncio.current_task().cancel()  # As `wait_for` does.
            await asyncio.sleep(9)
        for page in range(4):
            raised(asyncio.CancelledError, asyncio.run, fetch(page))
        assert "keep failing" in raised(shim.Denied, asyncio.run, fetch(4)).reason
    """)


def test_an_explained_empty_answer_still_counts_as_empty(rig, agent):
    agent.run("""
        assert shim.explain_empty([0], "Stop.") == [0] and shim.explain_empty(0, "Stop.") == 0
        shim.act("usage").done(shim.explain_empty([], "That month has no usage; tell the user."))
    """)
    [done] = rig.records("done")
    assert "tell the user" in done["preview"]


def test_a_huge_or_deep_result_does_not_fail_the_work(rig, agent):
    agent.run("""
        deep = []
        for _ in range(300):
            deep = [deep]
        for result in ("x" * (17 << 20), deep):
            shim.act("read").done(result)
            asyncio.run(shim.act("read").done_async(result))
        assert "100 levels" in str(raised(shim.BadRequest, shim.act, "parse", [deep, b""]))
        assert "16 MiB" in str(raised(shim.BadRequest, shim.act, "write", "x" * (17 << 20)))
        big = ["é" * (1 << 20)]
        assert asyncio.run(shim.once_async("a", key="k", do=lambda: big)) == shim.once("a", key="k", do=list) == big
    """)
    assert len(rig.records("done")) == 5


def test_lockout_does_not_return(rig, agent):
    source = "try:\n    shim.lockout(ValueError('login page \\udc80'))\nfinally:\n    open('survived', 'w')"
    agent.run(source, status=124)
    assert "login page" in rig.sentinel()["reason"]
    assert not (rig.work / "survived").exists()


def test_a_guarded_method_tells_its_objects_apart_and_shows_nothing_of_them(rig, agent):
    agent.run("""
        class User:
            def __init__(self):
                self.diary = "dear diary"
            @shim.guard("greet")
            def greet(self, text):
                return "ok"
        for _ in range(5):
            User().greet("hi")
    """)
    previews = {it["preview"] for it in rig.records("act")}
    assert len(previews) == 5 and "diary" not in str(previews)
