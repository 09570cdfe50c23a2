import runpy

from rig import ROOT


def test_random_sigkills_of_the_supervisor_lose_nothing(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "sigkills.py"))
    found = benchmark["measure"](10)
    assert (found["kills"], found["allowed"] > 0) == (10, True)
    assert {fault: found[fault] for fault in benchmark["FAULTS"] if found[fault]} == {}
