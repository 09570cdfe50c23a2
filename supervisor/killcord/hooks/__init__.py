"""Checking a tool call before it runs: coding clients' hooks, and the MCP wrapper."""
