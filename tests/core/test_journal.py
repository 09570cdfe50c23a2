"""The journal is torn, damaged, rotated and tampered with, and no budget refills."""

import os
import shutil
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killcord.config.load import load
from killcord.engine.records import Act, Begin
from killcord.engine.verdicts import Terms
from killcord.store import enforced, journal
from killcord.store.folder import StateFolder
from killcord.store.ledger import Ledger
from killcord.store.recovery import recover
from rig import is_alive, wait_for

FIVE_A_DAY = '[[limit]]\nmax = 5\nper = "24h"\non_breach = "deny"\n'
COUNT = "ask = connect(); print(sum(ask(op='act', kind='post')['verdict'] == 'allow' for _ in range(%d)))"


def written(rig, actions, config=""):
    """A journal as a supervisor that was cut off would leave it."""
    rig.config(config)
    loaded, folder = load(str(rig.work / "killcord.toml")), StateFolder(str(rig.state))
    folder.try_lock()
    ledger = Ledger(folder, enforced.accept(loaded))
    ledger.engine.begin(Begin(process=True), Terms(), ledger.now())
    for _ in range(actions):
        ledger.engine.admit(Act(kind="post", preview="x" * 150), Terms(), ledger.now())
        ledger.commit()
    folder.unlock()
    return folder, loaded


def counted(found):
    return next(window.total for key, window in found.engine.state.windows.items() if key.startswith("actions"))


def test_a_torn_write_loses_only_the_unfinished_record(rig):
    folder, config = written(rig, 3)
    (segment,) = (rig.state / "journal").iterdir()
    data = segment.read_bytes()
    for cut in range(data.index(b'{"type":"begin"'), len(data) + 1):
        segment.write_bytes(data[:cut])
        found = recover(folder, config)
        assert counted(found) == data[: data.rfind(b"\n", 0, cut)].count(b'"act"') and not found.damage, cut


def test_a_start_goes_on_after_a_torn_record(rig):
    written(rig, 3, FIVE_A_DAY)
    with open(next((rig.state / "journal").iterdir()), "ab") as segment:
        segment.write(b'{"type":"act","n":9')
    assert rig.run(COUNT % 5).stdout == "2\n"
    assert [record["n"] for record in rig.records()[1:]] == list(range(1, len(rig.records())))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_damage_further_in_locks_keeps_the_file_and_says_how_to_go_on(rig, checkpointed):
    written(rig, 3, FIVE_A_DAY)
    if checkpointed:
        rig.run("pass")
    (segment,) = (rig.state / "journal").iterdir()
    segment.write_bytes(damaged := segment.read_bytes().replace(b'"type":"begin"', b'"type":"beg!n"', 1))
    refused = rig.run("print('ran')")
    assert (refused.returncode, refused.stdout) == (124, "")
    assert segment.name in refused.stderr and "killcord resume" in refused.stderr
    assert rig.sentinel()["rule"].startswith("journal") and segment.read_bytes() == damaged
    rig.cli("resume")
    assert rig.run(COUNT % 5).stdout == "2\n"


def test_no_damage_to_the_journal_crashes_the_reader_or_drops_a_record_unnoticed(rig):
    folder, config = written(rig, 6)
    (segment,) = (rig.state / "journal").iterdir()
    data = segment.read_bytes()
    last_record = data.rindex(b"\n", 0, -1)

    @settings(max_examples=400)
    @given(st.integers(0, last_record - 300), st.integers(0, 250), st.binary(max_size=8))
    def damage(place, length, junk):
        segment.write_bytes(data[:place] + junk + data[place + length :])
        found = recover(folder, config, found_boot)
        assert found.damage or counted(found) == 6

    found_boot = recover(folder, config).engine.state.boot
    damage()


def test_rotation_and_retention_bound_the_disk_and_keep_the_counters(rig, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 100_000)
    folder, config = written(rig, 9000, "journal_max_mb = 1")
    sizes = [path.stat().st_size for path in (rig.state / "journal").iterdir()]
    assert len(sizes) > 5 and sum(sizes) <= 1 << 20
    found = recover(folder, config)
    assert counted(found) == 9000 and not found.damage


def test_retention_deletes_only_what_is_older_than_it_and_every_window(rig, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 2000)
    written(rig, 40, 'retention = "1d"\n[[limit]]\nmax = 50\nper = "7d"')
    oldest, old, *_ = sorted((rig.state / "journal").iterdir())
    for path, days in ((oldest, 8), (old, 6)):
        os.utime(path, (time.time() - days * 86400,) * 2)
    assert rig.run("pass").returncode == 0
    assert old.exists() and not oldest.exists()


def test_a_journal_from_a_newer_version_is_refused_untouched(rig):
    written(rig, 1)
    (rig.state / "checkpoint.json").unlink()
    (segment,) = (rig.state / "journal").iterdir()
    segment.write_bytes(newer := segment.read_bytes().replace(b'"version":1', b'"version":99'))
    done = rig.run("pass")
    assert done.returncode == 125 and "Upgrade killcord" in done.stderr and segment.read_bytes() == newer


def live(state):
    return max((state / "journal").iterdir())


def replace(path):
    shutil.copy(path, path.with_suffix(".copy"))
    path.with_suffix(".copy").rename(path)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(path.read_bytes().replace(b'"post"', b'"past"'))


TAMPERING = {
    "delete the journal": lambda state: live(state).unlink(),
    "truncate the journal": lambda state: live(state).write_bytes(b""),
    "overwrite the journal in place": lambda state: overwrite(live(state)),
    "replace the journal": lambda state: replace(live(state)),
    "delete the checkpoint": lambda state: (state / "checkpoint.json").unlink(),
    "truncate the checkpoint": lambda state: (state / "checkpoint.json").write_bytes(b""),
    "delete the config in force": lambda state: (state / "enforced.json").unlink(),
    "delete the socket": lambda state: next((state / ".runtime").glob("*.sock")).unlink(),
    "move the folder": lambda state: state.rename(state.with_name("moved")),
    "delete the folder": lambda state: shutil.rmtree(state, ignore_errors=True),
}


@pytest.mark.parametrize("deed", TAMPERING)
def test_tampering_trips_and_the_counters_survive(rig, deed):
    rig.config(FIVE_A_DAY)
    supervisor = rig.start("ask = connect(); [ask(op='act', kind='post') for _ in range(3)]; ready(); time.sleep(29)")
    wait_for((rig.state / "checkpoint.json").exists)
    TAMPERING[deed](rig.state)
    assert supervisor.wait() == 124 and not is_alive(rig.pid())
    assert rig.sentinel()["rule"].startswith("tamper")
    rig.cli("resume")
    assert rig.run(COUNT % 5).stdout == "2\n"
