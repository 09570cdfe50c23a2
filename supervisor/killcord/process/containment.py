"""Says what holds an agent's tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from killcord.process.spawn import Spec


def describe_containment(spec: Spec) -> str:
    holds = ["process group", "subreaper" if spec["exact"] else "process scan (best effort)"]
    return ", ".join([*holds, *["cgroup"] * bool(spec["cgroup"]), "guardian"])
