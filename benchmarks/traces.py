"""Loop detection on recorded runs: `traces.py [RUNS.jsonl.gz]`, by default ../shared/traces beside the checkout.

Each line is a run with `source`, `success` and `steps` (`tool`, `args`, `result`, `error`). Each goes through the real
engine as a declared run, with default settings, a second a step. A refused step is skipped and the recording goes
on, since it cannot heed advice. The peers are their published rules on the same steps, not their programs.
"""

import gzip
import json
import sys
from pathlib import Path

from harness import ROOT, row
from killcord.config.schema import Config
from killcord.engine.engine import Engine
from killcord.engine.records import Act, Begin, Done
from killcord.engine.verdicts import Allow, Terms
from killcord.text import fingerprint

EMPTY = ("", "[]", "{}", "null", "None")
CODING = "mini-swe-agent"


def killcord_stops(steps, at=("stop",)):
    engine = Engine(Config())
    engine.begin(Begin(process=True), Terms(), 0.0)
    run = engine.begin(Begin(), Terms(), 0.0).run
    for now, step in enumerate(steps):
        verdict = engine.admit(Act(kind=step["tool"], run=run, args=fingerprint(step["args"])[0]), Terms(now), now)
        if not isinstance(verdict, Allow):
            if verdict.verdict in at:
                return True
            continue
        done = Done(id=verdict.id, error=step["error"], empty=step["result"] in EMPTY)
        done.result, done.preview = fingerprint(step["result"])
        engine.done(done, now)
    return False


def repeats(items, length, times):
    """Whether some block of `length` items comes `times` times in a row."""
    starts = range(len(items) - length * times + 1)
    return any(items[at : at + length * times] == items[at : at + length] * times for at in starts)


def openhands_stops(steps):
    pairs = [(step["tool"], step["args"], step["result"]) for step in steps]
    failures = [(step["tool"], step["args"]) if step["error"] else at for at, step in enumerate(steps)]
    return repeats(pairs, 1, 4) or repeats(failures, 1, 4) or repeats(pairs, 2, 3)


def gemini_stops(steps):
    calls = [(step["tool"], step["args"]) for step in steps]
    return any(repeats(calls, length, 5) for length in range(1, 6))


def main():
    given = [word for word in sys.argv[1:] if not word.startswith("--")]
    path = Path(given[0]) if given else ROOT.parent / "shared" / "traces" / "runs.jsonl.gz"
    if not path.exists():
        return print(f"traces: skipped, because there is no {path}", file=sys.stderr)
    with gzip.open(path, "rt") as lines:
        runs = [json.loads(line) for line in lines]
    good = [run for run in runs if run["success"]]
    bad = [run for run in runs if not run["success"]]
    coding = [run for run in good if run["source"] == CODING]
    groups = (
        ("Failed runs stopped", bad, "at least 40%", lambda n, of: n >= 0.4 * of),
        ("Successful runs stopped", good, "at most 0.5%", lambda n, of: n <= 0.005 * of),
        ("Successful coding runs stopped", coding, "at most 1", lambda n, _: n <= 1),
    )
    for measure, group, target, meets in groups:
        ours, hands, gemini = (
            sum(stops(run["steps"]) for run in group) for stops in (killcord_stops, openhands_stops, gemini_stops)
        )
        size = len(group) or 1
        beside = f"OpenHands' rules {hands / size:.2%}, Gemini CLI's {gemini / size:.2%}"
        row(measure, f"{ours} of {size} ({ours / size:.2%})", beside=beside, target=target, met=meets(ours, size))
    refused = sum(killcord_stops(run["steps"], at=("deny", "stop")) for run in good)
    return row("Successful runs with any call refused", f"{refused} of {len(good)}")


if __name__ == "__main__":
    main()
