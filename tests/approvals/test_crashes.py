import pytest

from crash_trials import FAULTS, run_trials


@pytest.mark.parametrize(
    "case",
    [
        ("agent", "during", "ask"),
        ("supervisor", "during", "approve"),
        ("agent", "during", "intend"),
        ("supervisor", "before", "do"),
        ("all", "before", "record"),
    ],
    ids="-".join,
)
def test_a_kill_causes_no_double_post_no_unapproved_post_and_no_lost_answer(rig, case):
    tally = run_trials(rig, [case])
    assert {fault: tally[fault] for fault in FAULTS} == dict.fromkeys(FAULTS, 0)
