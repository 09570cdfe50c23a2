"""The presets and unit templates: inside the package in a wheel, and at the top of a checkout."""

from pathlib import Path


def read(folder: str, name: str) -> str:
    package = Path(__file__).resolve().parent
    root = package / "_shipped" if (package / "_shipped").is_dir() else package.parents[1]
    return (root / folder / name).read_text(encoding="utf-8")
