"""Finding the cause of each cache miss in a token log."""
