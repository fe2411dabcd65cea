"""Watching a replica over HTTP, and judging what it shows."""
