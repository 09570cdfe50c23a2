"""Declared runs, and the current run in threads and tasks."""

DECLARED = '[run]\nunit = "declared"\n'


def test_the_run_follows_work_into_threads_pools_and_tasks(rig, agent):
    agent.run("""
        pool = concurrent.futures.ThreadPoolExecutor(1)
        async def job(name):
            async with shim.run(name) as run:
                await asyncio.create_task(shim.act_async(name))
                await asyncio.get_running_loop().run_in_executor(pool, shim.act, name)
                thread = threading.Thread(target=shim.act, args=[name])
                thread.start()
                thread.join()
                await asyncio.get_running_loop().run_in_executor(pool, run.carry(shim.act), name)
        async def main():
            await asyncio.gather(job("a"), job("b"))
        asyncio.run(main())
        with shim.run("c"):
            pool2 = concurrent.futures.ThreadPoolExecutor(1)
            pool2.submit(shim.act, "c").result()
            outside = __import__("contextvars").Context()
            outside.run(pool2.submit, shim.act, "process").result()
        pool.submit(shim.act, "process").result()
    """)
    names = {it["run"]: "process" if it.get("process") else it["name"] for it in rig.records("begin")}
    actions = rig.records("act")
    assert len(actions) == 11
    assert [names[it["run"]] for it in actions] == [it["kind"] for it in actions]


def test_a_stop_gets_past_retries_and_ends_only_its_run(rig, agent):
    rig.config(DECLARED + "actions = 2")
    agent.run("""
        def stubborn():
            with shim.run():
                while True:
                    try:
                        shim.act("try")
                    except Exception:
                        pass
        stop = raised(shim.Stopped, stubborn)
        assert (stop.report["outcome"], stop.report["rule"], stop.report["actions"]) == ("stopped", "run:actions", 2)
        with shim.run() as run:
            shim.act("next")
        assert run.report["outcome"] == "finished"
    """)


def test_a_run_that_was_cut_off_never_looks_like_a_success(rig, agent):
    rig.config("proxy = false\n" + DECLARED + "tokens = 10")
    agent.run("""
        import contextvars
        def overspend():
            global straggler
            with shim.run():
                straggler = contextvars.copy_context()
                with shim.turn() as turn:
                    turn.spent(tokens=11)
        assert raised(shim.Stopped, overspend).report["tokens"] == 11
        raised(shim.Stopped, straggler.run, shim.act, "late")
    """)
    assert not rig.records("act")


def test_work_that_outlives_a_finished_run_belongs_to_what_enclosed_it(rig, agent):
    agent.run("""
        import contextvars
        with shim.run() as outer:
            with shim.run():
                straggler = contextvars.copy_context()
            assert straggler.run(shim.current_run) == outer.id
        straggler.run(shim.act, "late")
    """)


def test_a_failed_run_is_reported_and_a_forked_child_does_not_end_it(rig, agent):
    agent.run("""
        def fail():
            with shim.run("job") as run:
                if not (child := os.fork()):
                    shim.act("child")
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0
                subprocess.run(["killcord", "act", "shell"], env={**os.environ, "KILLCORD_RUN": run.id}, check=True)
                raise KeyError
        raised(KeyError, fail)
    """)
    report = rig.records("end")[0]["report"]
    assert (report["outcome"], report["kinds"]) == ("failed", {"child": 1, "shell": 1})


def test_a_worker_that_was_forked_in_a_run_goes_on_working_after_it(rig, agent):
    agent.run("""
        import multiprocessing
        with shim.run():
            pool = multiprocessing.get_context("fork").Pool(1)
        with pool:
            assert pool.apply(eval, ["__import__('agent_shim').act('late').id"])
    """)
