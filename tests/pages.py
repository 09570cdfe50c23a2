"""The pages that users read, and the code in them."""

import re
import textwrap

from rig import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").rglob("*.md")))
}
_FENCED = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")


def blocks(*languages):
    """Each fenced block in these languages, by its page and line."""
    return {
        f"{page}:{text.count(chr(10), 0, found.start()) + 1}": textwrap.dedent(found[2])
        for page, text in PAGES.items()
        for found in _FENCED.finditer(text)
        if found[1] in languages
    }


def prose(text):
    return _FENCED.sub("", text)
