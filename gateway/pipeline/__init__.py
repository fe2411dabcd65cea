"""The one way that every request takes: prompt, keys, lease, relay, record."""
