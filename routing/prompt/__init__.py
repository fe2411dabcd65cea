"""Prompts: reading them from a request, hashing them, and turning them into token ids."""
