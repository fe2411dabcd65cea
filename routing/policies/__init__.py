"""Rules that pick a replica for a prompt."""
