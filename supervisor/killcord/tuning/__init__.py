"""Choosing bounds and proving them: `calibrate`, `replay` and `drill`. None of it runs in the supervisor."""
