"""The table in docs/threat-model.md is what really happens. KILLCORD_FULL=1 runs every cell."""

import os
import runpy
from pathlib import Path

import pytest

from rig import ROOT, need
from sandbox import IS_ROOT, need_landlock, need_nobody

misbehaving = runpy.run_path(str(Path(__file__).with_name("misbehaving.py")))
AGENTS, COLUMNS = misbehaving["AGENTS"], list(misbehaving["COLUMNS"])


def published():
    page = (ROOT / "docs" / "threat-model.md").read_text()
    table = page[page.index("| The agent |") :].partition("\n\n")[0]
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {heading: {row[0]: row[n] for row in rows} for n, heading in enumerate(headings) if n}


def test_the_page_lists_every_agent_and_strict_loses_to_none():
    table = published()
    assert list(table) == COLUMNS
    assert all(list(cells) == list(AGENTS) for cells in table.values())
    assert {*table["`strict`"].values(), *table["`strict`, root"].values()} == {"blocked", "locked"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("heading", COLUMNS)
def test_each_agent_ends_as_the_page_says(heading):
    """The usual slice is all of `strict` for an ordinary user, and a fifth of each other column."""
    need(IS_ROOT or misbehaving["COLUMNS"][heading][1], "this column needs root")
    if "auto" in heading:
        need_landlock()
    if "user" in heading:
        need_nobody()
    cells = list(published()[heading].items())
    if heading != "`strict`" and not os.environ.get("KILLCORD_FULL"):
        cells = cells[COLUMNS.index(heading) % 5 :: 5]
    assert misbehaving["column"](heading, dict(cells)) == dict(cells)
