"""Metering model calls. It runs in a process of its own, which wiring.py asks for."""
