def test_a_run_with_a_step_a_turn_and_a_keyed_action_is_journalled(rig):
    done = rig.run("""
        import agent_shim as shim, asyncio
        with shim.run("job") as run:
            shim.act("like")
            with shim.step("search", {"q": "a"}) as step:
                step.result = ["hit"]
            with shim.turn("m") as turn:
                turn.spent(input_tokens=3, output_tokens=4, usd=0.1)
            print([shim.once("post", key="k", do=lambda: n) for n in (1, 2)])
            print(asyncio.run(shim.once_async("post", key="j", do=lambda: asyncio.sleep(0, 5))))
            asyncio.run(shim.act_async("like"))
        print(*(run.report[name] for name in ("outcome", "actions", "turns", "tokens", "usd")))
        shim.lockout("login page")
    """)
    assert done.returncode == 124, done.stderr
    assert "login page" in rig.sentinel()["reason"]
    report = rig.records("end")[0]["report"]
    assert (report["outcome"], report["actions"], report["turns"], report["tokens"]) == ("finished", 5, 1, 7)
