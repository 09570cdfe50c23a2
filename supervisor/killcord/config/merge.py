"""What to enforce when a config changed while the agent, which may have been the editor, was running."""

from typing import Any, TypeVar

from msgspec.structs import replace

from killcord.config.schema import COUNTED_CEILINGS, Config

T = TypeVar("T")

_ISOLATION = ("none", "auto", "strict")
_STRICTNESS = ("off", "third_repeat", "any_repeat")


def both(old: Config, new: Config) -> Config:
    """The old settings, tightened by every bound of the new. The command line is a person's, so it stands."""

    def union(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(first + second))

    def lower(name: str) -> Any:
        return min((v for v in (getattr(old.run, name), getattr(new.run, name)) if v is not None), default=None)

    ceilings = {name: lower(name) for name in (*COUNTED_CEILINGS, "time", "call_time")}
    by_kind = {
        kind: min(seconds, old.run.call_time_by_kind.get(kind) or old.run.call_time or seconds)
        for kind, seconds in new.run.call_time_by_kind.items()
    }
    new_lanes = {lane.name: lane.limit for lane in new.lane}
    typed = "command" in old.flags | new.flags and not old.lane  # An old typed one was for that start alone.
    return replace(
        old,
        command=new.command if typed else old.command,
        workdir=new.workdir if typed else old.workdir,
        flags=new.flags,
        isolation=max(old.isolation, new.isolation, key=_ISOLATION.index),
        # Built-in limits are spelled out, or a looser new limit would replace them.
        limit=union(tuple(limit for limit in old.limits if not limit.lane), new.limit),
        lane=tuple(replace(lane, limit=union(lane.limit, new_lanes.get(lane.name, ()))) for lane in old.lane),
        quiet_hours=union(old.quiet_hours, new.quiet_hours),
        lockout=union(old.lockout, new.lockout),
        run=replace(old.run, **ceilings, call_time_by_kind=old.run.call_time_by_kind | by_kind),
        loops=replace(
            old.loops,
            enabled=old.loops.enabled or new.loops.enabled,
            strict=max(old.loops.strict, new.loops.strict, key=_STRICTNESS.index),
            polling=tuple(kind for kind in old.loops.polling if kind in new.loops.polling),
        ),
        approval=replace(old.approval, kind=(), match="", rule=union(old.approval.rules, new.approval.rules)),
    )
