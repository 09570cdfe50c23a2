"""The docs and the reader agree."""

import re
from typing import get_args

import pytest

from killcord.config import load, tables
from killcord.config.schema import Config
from pages import PAGES, blocks

TABLES = {"Top level": Config} | {f"`{header}`": cls for header, cls in tables.tables()}
BLOCKS = blocks("toml")


@pytest.mark.parametrize("title", TABLES)
def test_the_reference_lists_each_setting_and_no_other(title):
    section = PAGES["docs/config.md"].partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    listed = {key for cell in re.findall(r"(?m)^\| (`.*?) \|", section) for key in re.findall(r"`(\w+)`", cell)}
    subtables = {cls for _, cls in tables.tables(TABLES[title])}
    settings = tables.settings(TABLES[title]).items()
    assert listed == {key for key, (_, kind, _) in settings if not subtables & {kind, *get_args(kind)}}


@pytest.mark.parametrize("block", BLOCKS)
def test_each_example_loads(tmp_path, block):
    (tmp_path / "example.toml").write_text(BLOCKS[block])
    assert load.load(str(tmp_path / "example.toml")).file_digest
