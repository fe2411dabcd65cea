"""Tries an engine as the gateway would use it, and says what to change."""
