"""Talks to the outside: vLLM's wire formats and metrics, connections, health and Redis."""
