"""Carries a request to a replica and its reply to the client."""
