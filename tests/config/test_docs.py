"""The docs and the reader agree."""

import re
import textwrap
from typing import get_args

import pytest

from killcord.config import load, tables
from killcord.config.schema import Config
from rig import ROOT

TABLES = {"Top level": Config} | {f"`{header}`": cls for header, cls in tables.tables()}
BLOCKS = {
    f"{page.name}-{number}": textwrap.dedent(block)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    for number, block in enumerate(re.findall(r"(?ms)^ *```toml\n(.*?)^ *```", page.read_text()), 1)
}


@pytest.mark.parametrize("title", TABLES)
def test_the_reference_lists_each_setting_and_no_other(title):
    section = (ROOT / "docs/config.md").read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    listed = {key for cell in re.findall(r"(?m)^\| (`.*?) \|", section) for key in re.findall(r"`(\w+)`", cell)}
    subtables = {cls for _, cls in tables.tables(TABLES[title])}
    settings = tables.settings(TABLES[title]).items()
    assert listed == {key for key, (_, kind, _) in settings if not subtables & {kind, *get_args(kind)}}


@pytest.mark.parametrize("block", BLOCKS)
def test_each_example_loads(tmp_path, block):
    (tmp_path / "example.toml").write_text(BLOCKS[block])
    assert load.load(str(tmp_path / "example.toml")).file_digest
