"""A circuit breaker that an AI agent cannot decline."""
