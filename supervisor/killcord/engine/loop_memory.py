from msgspec import Struct


class LoopMemory(Struct, omit_defaults=True):
    """What the loop rule remembers of one run."""

    call: str = ""
    result: str = ""
    repeats: int = 0
    refusals: int = 0
