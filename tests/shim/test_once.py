"""Approvals and keyed actions, sync and async."""

import pytest

from rig import wait_for

FORMS = {
    "sync": "once = shim.once",
    "async": """
def once(*args, do, check=None, **options):
    def twin(function):
        async def call():
            await asyncio.sleep(0)
            return function()
        return function and call
    return asyncio.run(shim.once_async(*args, do=twin(do), check=twin(check), **options))""",
}


@pytest.fixture(params=FORMS)
def head(request):
    lines = [*FORMS[request.param].split("\n"), "def fail():", "    raise ConnectionError", ""]
    return "\n" + "\n".join(" " * 8 + line for line in lines)


def test_it_happens_once_across_processes(agent, head):
    source = (
        head
        + """
        def post():
            print("posted")
            return {"id": 7}
        assert once("post", {"text": "hi"}, key="k", do=post) == {"id": 7}
    """
    )
    assert [agent.run(source).stdout for _ in range(2)] == ["posted\n", ""]


def test_only_a_definite_no_from_the_check_allows_a_retry(rig, agent, head):
    agent.run(
        head
        + """
        def retry(key, check):
            raised(ConnectionError, once, "post", key, key=key, do=fail)
            return once("post", key, key=key, do=lambda: "again", check=check)
        assert retry("no", lambda: False) == "again"
        assert retry("yes", lambda: {"id": 7}) == {"id": 7} == once("post", key="yes", do=fail)
        for key, check in {"none": lambda: None, "empty": list, "broken": fail, "unchecked": None}.items():
            assert raised(shim.OutcomeUnknown, retry, key, check).approval
        assert [it["retry"] for it in shim.parked()] == [True] * 4
    """
    )


def test_a_ruling_against_a_retry_reaches_the_agent_with_its_reason(rig, agent):
    agent.run("""
        raised(ZeroDivisionError, shim.once, "post", key="k", do=lambda: 1 / 0)
        raised(shim.OutcomeUnknown, shim.once, "post", key="k", do=print)
    """)
    rig.cli("reject", rig.json("approvals")[0]["approval"], "it is out already")
    assert (
        "it is out already" in agent.run('print(raised(shim.AlreadyDone, shim.step("post", key="k").__enter__))').stdout
    )


def test_a_second_caller_neither_goes_nor_checks_while_the_first_is_at_work(agent, head):
    agent.run(
        head
        + """
        results = []
        with shim.step("post", key="k") as step:
            assert raised(shim.OutcomeUnknown, once, "post", key="k", do=fail, check=lambda: False).running
            waiter = threading.Thread(target=lambda: results.append(once("post", key="k", do=fail, wait=20)))
            waiter.start()
            step.result = "first"
        waiter.join()
        assert results == ["first"]
        assert raised(shim.AlreadyDone, shim.step("post", key="k").__enter__).result == "first"
    """
    )


def test_a_new_process_picks_up_what_was_parked_and_waits_for_the_answer(rig, agent, head):
    rig.config('[approval]\nkind = ["publish"]')
    agent.run(
        head
        + """
        for text in ("good", "bad"):
            assert raised(shim.Pending, once, "publish", {"text": text.encode()}, key=text, do=fail).approval
    """
    )
    process = agent.start(
        head
        + """
        good, bad = asyncio.run(shim.parked_async())
        assert once(good["kind"], good["args"], key=good["key"], do=lambda: 1, wait=shim.FOREVER) == 1
        denial = raised(shim.Denied, once, bad["kind"], bad["args"], key=bad["key"], do=fail, wait=float("inf"))
        assert denial.status == "rejected" and "too rude" in denial.reason
    """
    )
    wait_for(lambda: rig.records("held"), "the waiter")
    good, bad = (it["approval"] for it in rig.records("asked"))
    person = rig.connect()
    person.ask(op="answer", approval=bad, approve=False, reason="too rude")
    person.ask(op="answer", approval=good, approve=True)
    agent.finishes(process)
    assert len(rig.records("asked")) == 2


def test_the_decorator_keys_each_call_and_slips_do_not_pass_for_success(agent):
    agent.run("""
        sent = []
        @shim.guard("mail", key=lambda to: f"mail-{to}", check=lambda to: to in sent)
        def mail(to):
            sent.append(to)
            raise TimeoutError
        raised(TimeoutError, mail, "ada")
        assert mail(to="ada") is True and sent == ["ada"]

        raised(TypeError, shim.once, "post", key=None, do=list)
        raised(TypeError, shim.once, "post", key="async", do=lambda: asyncio.sleep(0))
        raised(shim.OutcomeUnknown, shim.once, "post", key="async", do=list)
        inner = shim.step("mail", key="mail-ada").__enter__
        raised(shim.AlreadyDone, shim.once, "outer", key="outer", do=inner)
    """)
