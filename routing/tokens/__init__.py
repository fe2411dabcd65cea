"""Chat templates, tokenising and detokenising, from files already on disk."""
