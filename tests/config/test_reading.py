"""A config as people save it gives the clean result, or a message with the file, the key and the fix."""

import os
import re
import textwrap
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killcord.config import load, tables
from killcord.config.describe import bounds
from killcord.config.schema import Config
from killcord.errors import ConfigError
from rig import ROOT

PRESETS = sorted((ROOT / "config").glob("*.toml"))
LIMIT = "[[limit]]\nmax = 5\n"
QUIET = '[[quiet_hours]]\nto = "01:00"\n'


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        path = tmp_path / "bot.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load.load(str(path), flags)

    return read


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_line_ends_marks_and_indents_change_nothing(read, preset):
    text = preset.read_text()
    for variant in ("\ufeff" + text, text.replace("\n", "\r\n"), text.rstrip(), textwrap.indent(text, "\t")):
        assert bounds(read(variant)) == bounds(read(text))


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (86400, ["24h", "24H", "1 day", "1 Day", " 24 hours ", "day", "daily", "1440m", "24\u00a0h"]),
        (5400, ["1.5h", "1h30m", "1h 30m", "1 hour, 30 minutes", "90 MIN"]),
        (0.25, ["250ms", ".25s"]),
    ],
)
def test_durations(read, seconds, spellings):
    assert {read(f'{LIMIT}per = "{text}"').limit[0].per for text in spellings} == {seconds}


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (18 * 3600, ['"18:00"', '"6pm"', '"6 PM"', '"6:00 p.m."', '"18.00"', "18:00:00", '"18:00:00"']),
        (0, ['"12am"', '"midnight"', '"24:00"', '"0:00"']),
        (12 * 3600 + 1800, ['"12:30pm"', '"12:30"']),
    ],
)
def test_times_of_day(read, seconds, spellings):
    assert {read(f"{QUIET}from = {text}").quiet_hours[0].start for text in spellings} == {seconds}


def test_days_zones_amounts_and_choices(read):
    for days in ('"weekends"', '["Sat", "SUNDAY"]', '"sat, sun"', '"Sat \u2013 Sun"', '"saturdays to sundays"'):
        hours = read(f'{QUIET}from = "6pm"\ndays = {days}\ntimezone = "europe/paris"').quiet_hours[0]
        assert (hours.days, hours.timezone.lower()) == ((5, 6), "europe/paris")
    assert read(f'{QUIET}from = "6pm"\ndays = "fri-mon"').quiet_hours[0].days == (0, 4, 5, 6)
    run = read('[run]\nusd = "$0.10"\ntokens = 2e6\nturns = "40"\non_breach = "STOP"').run
    assert (run.usd, run.tokens, run.turns, run.on_breach) == (Decimal("0.1"), 2_000_000, 40, "stop")
    assert read('[limit]\nmax = 5\nper = "1h"\nkind = "reply"').limit[0].kind == ("reply",)
    assert read("""command = 'python "my bot.py" "a|b" #1'""").command == ("python", "my bot.py", "a|b", "#1")


def test_paths_start_at_the_file_and_flags_add_to_it(read, tmp_path):
    config = read(f'state_dir = "state"\n{LIMIT}per = "1h"', limit=[{"max": "2", "per": "1m"}], command=["true"])
    assert config.state_dir == str(tmp_path / "state")
    assert [limit.max for limit in config.limit] == [5, 2]
    with pytest.raises(ConfigError, match=r"^the command line: run\.usd"):
        read("# Nothing yet.", run={"usd": "lots"})


@pytest.mark.parametrize(("own", "backstop"), [("150/24h", 10_000), ("50000/24h", 50_000), ("1000/1h", 24_000)])
def test_only_observing_never_kills_what_the_limits_would_allow(read, own, backstop):
    config = read('[[limit]]\nmax = {}\nper = "{}"'.format(*own.split("/")), observe_only=True)
    tripping = [limit for limit in config.limits if (limit.count, limit.on_breach) == ("actions", "trip")]
    assert [(limit.max, limit.per) for limit in tripping] == [(backstop, 86400)]


MISTAKES = [
    ('[[limits]]\nmax = 5\nper = "1h"', "'limits'. Did you mean 'limit'?"),
    (LIMIT, "limit #1: the setting 'per' is missing"),
    (f'{LIMIT}per = "1h"\nstate_dir = "x"', "move it above the first [table]"),
    ("max = 5", "belongs under [[limit]]"),
    ("limit = 5", "under a [[limit]] line"),
    ("[[run]]\nusd = 5", "under a [run] line"),
    ("[run]\nmax_turns = 5", "Did you mean 'turns'?"),
    (f"{LIMIT}per = 60", "limit #1.per = 60 has no unit"),
    (f'{LIMIT}per = "1M"', "minutes or months"),
    (f'{LIMIT}per = "1 30m"', "not a length of time"),
    (f'{LIMIT}per = "1,5h"', "not a length of time"),
    (f'{LIMIT}per = "-1h"', "not a length of time"),
    (f'{LIMIT}per = "0s"', "out of range"),
    (f"{LIMIT}per = 24h", "in quotes"),
    (f"{LIMIT}per = \u201c24h\u201d", "curly quotes"),
    (f"{LIMIT}max = 6\n", "set twice"),
    (f'{LIMIT}per = "1h"\non_breach = "kill"', "Use one of: trip"),
    (f'{LIMIT}per = "1h"\nkind = "reply, like"', "['reply', 'like']"),
    (f'{LIMIT}per = "1h"\nkind = []', "names nothing"),
    (f'{LIMIT}per = "1h"\nkind = "all"', 'write "*"'),
    (f'{LIMIT}per = "1h"\nkind = "mcp__.*"', "not a regular expression"),
    ('[approval]\nkind = "Bash(git push:*)"', "no part of a kind"),
    ('[approval]\nexpires = "1d"', "does not say what needs approval"),
    *[(f"[run]\nusd = {bad}", "run.usd") for bad in ("nan", "inf", "-1", "true", '"5,00"', "1e300", "[]")],
    ("[run]\ntokens = 2.000", "write thousands as 1_000"),
    ("[run]\ntokens = 2,000", "without commas"),
    ("[run]\nturns = 0", "1 or more"),
    ('[loops]\nenabled = "no"', "true or false"),
    (f"{QUIET}from = 18:00", "in quotes"),
    (f"{QUIET}from = 6", "quiet_hours #1.from = 6 is not a time of day"),
    (f'{QUIET}from = "18:00 UTC"', "goes in `timezone`"),
    (f'{QUIET}from = "1am"', "always quiet"),
    (f'{QUIET}from = "6pm"\ntimezone = "New York"', "'America/New_York'"),
    (f'{QUIET}from = "6pm"\ntimezone = "EST"', "summer time"),
    (f'{QUIET}from = "6pm"\ndays = "mon-"', "no day called"),
    ("[[lockout]]\nmatch = '[ERROR] locked'", r"Write \[ERROR\]"),
    ("[[lockout]]\nmatch = '/locked/i'", "(?i)"),
    ("[[lockout]]\nmatch = 'locked|'", "matches every line"),
    ("[[lockout]]\nmatch = '*locked*'", "not a regular expression"),
    ('[[lockout]]\nmatch = "\\blocked"', "backspace"),
    ('[[lockout]]\nmatch = "\\d+ locked"', "single quotes"),
    ("[[lockout]]\nmatch = '''\nlocked\n'''", "line break"),
    ("[[lockout]]\nmatch = ['a', 'b']", "with | between"),
    ("[[lockout]]\nmatch = 'a'\nfile = 'logs/*.log'", "no variables or wildcards"),
    ("[[lockout]]\nmatch = 'a'\nfile = '$HOME/bot.log'", "no variables or wildcards"),
    *[(f"command = '{line}'", "needs a shell") for line in ("a | b", "A=1 b", "a ~/b", 'a "$B"', "a >log")],
    ("command = 'a \"b'", "unclosed quote"),
    ('command = ["a", 1]', "every word in quotes"),
    ('command = ["a",\n', "never closed"),
    ('name = "../x"', "cannot name a folder"),
    ("[[lockout]]\nmatch = 'LOCKOUT\u00a0DETECTED'", "U+00A0"),
    ("[approval]\nkind = 'publish\u200b'", "U+200B"),
    ("```toml\nname = 'x'\n```", "Remove the ``` lines"),
    ("[approval]\nkind = 'publish.'", "Did you mean 'publish'?"),
    ("[approval]\nkind = '\uff50\uff4f\uff53\uff54'", "Did you mean 'post'?"),
    *[(blank, "is empty") for blank in ("", "\ufeff\r\n")],
    ('[[limit]]\nmax = "$5"\nper = "1h"', 'Set count = "usd"'),
    ('[run]\ntokens = "$5"', "Dollars go in `usd`"),
    ("name: bot", "not YAML"),
    ("; note", "comment with #"),
    ("name\u00a0= 'x'", "non-breaking space"),
    ("# note\r[run]\rusd = 5", "carriage return"),
    ("name = 'x'".encode("utf-16"), "UTF-8"),
    ("name = 'x'".encode("utf-16-le"), "UTF-16"),
    ("# caf\u00e9".encode("cp1252"), "UTF-8"),
    ("a = " + "[" * 5000, "too deeply"),
    ("a." * 100_000 + "a = 1", "too deeply"),
    ("a = {" + "'a' . " * 100_000 + "a = 1}", "too deeply"),
    ("a = " + "9" * 5000, "too large"),
    ("a = 1e" + "9" * 30, "too large"),
    ("#" * (2 << 20), "over 1 MiB"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_names_the_file_and_the_fix(read, tmp_path, content, message):
    with pytest.raises(ConfigError) as error:
        read(content)
    assert str(error.value).startswith(str(tmp_path / "bot.toml"))
    assert message in str(error.value)


@pytest.mark.parametrize("line", ['token_file = "{}"', "token_file = {}", 'token = "{}"', 'chat_id = "{}"'])
def test_an_error_does_not_repeat_a_token(read, line):
    token = "123456789:" + "dummy" * 7
    with pytest.raises(ConfigError) as error:
        read("[telegram]\n" + "chat_id = 1\n" * ("chat_id" not in line) + line.format(token))
    assert "dummy" not in str(error.value)


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_no_slip_in_a_key_or_a_header_goes_unnoticed(read, preset):
    text = re.sub(r"#.*", "", preset.read_text())
    for found in re.finditer(r"(?m)^\[*(\w+)", text):
        for at in range(*found.span(1)):
            for slip in ("", text[at] * 2, "Q"):
                with pytest.raises(ConfigError):
                    read(text[:at] + slip + text[at + 1 :])


ANY_VALUE = st.recursive(
    st.booleans() | st.integers() | st.decimals() | st.times() | st.dates() | st.text("15hm:.-, $*[(\\'\0\u0663\u00b2"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["max", "per", "x"]), inner),
    max_leaves=3,
)


@settings(max_examples=60)
@given(ANY_VALUE)
def test_any_value_in_any_setting_is_read_or_refused_in_our_own_words(value):
    for _, cls in [("", Config), *tables.tables()]:
        for key, (_, kind, _) in tables.settings(cls).items():
            try:
                tables._read(kind, value, "file", "/", key)
            except ConfigError as error:
                assert str(error).startswith(f"file: {key}")
                assert str(error).endswith((".", "?")), "a bare Python error got through"


def test_a_long_value_is_refused_without_being_repeated(read):
    for key in ("stop_grace", "name", "journal_max_mb", "restart"):
        with pytest.raises(ConfigError) as error:
            read(f'{key} = "{"1" * 500_000}"')
        assert len(str(error.value)) < 600


def test_a_wrong_config_stops_before_the_agent_starts(rig):
    rig.config('[[limit]]\nmax = 5\npre = "1h"')
    done = rig.run("ready()")
    assert (done.returncode, rig.state.exists(), (rig.work / "ready").exists()) == (125, False, False)
    assert f"{rig.work}/killcord.toml: limit #1: unknown setting 'pre'. Did you mean 'per'?" in done.stderr


def test_a_config_that_would_be_passed_over_stops_the_start(rig):
    assert "empty path" in rig.run("ready()", "-c", "").stderr
    (rig.work / "killcord.toml").rename(rig.work / "killcord.toml.txt")
    assert "Name it killcord.toml" in rig.run("ready()").stderr
    os.mkfifo(rig.work / "killcord.toml")
    assert "is a pipe" in rig.run("ready()").stderr
    assert not (rig.work / "ready").exists()
