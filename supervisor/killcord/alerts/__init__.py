"""Telling a person, and hearing their answers. Only wiring.py is ever loaded into the supervisor."""
