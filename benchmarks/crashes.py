"""Does a crash ever post twice, post unapproved, or lose an answer?

Each trial takes one post through ask, approve, intend, do and record with the real shim. SIGKILL goes to the agent, to
the supervisor, or to both and the guardian, just before a step or up to 3 ms into it: 30 cases, taken in turn. Half of
the agents have a check of the outside world; for the rest a scripted person looks. Some requests are rejected.
tests/crash_trials.py has the details. 30 trials, or 500 with --full.
"""

import itertools
import sys

from harness import FULL, row, scratch

# isort: split
from crash_trials import CASES, FAULTS, run_trials


def main():
    count = 500 if FULL else len(CASES)
    with scratch() as rig:
        tally = run_trials(rig, itertools.islice(itertools.cycle(CASES), count))
    for fault in FAULTS:
        row(f"{fault.capitalize()} in {count} kills", tally[fault], target="0", met=not tally[fault])
    row("Unknown outcomes put to a person", tally["put to a person"])
    sys.exit(any(tally[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
