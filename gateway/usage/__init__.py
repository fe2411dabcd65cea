"""What each key has used, by model and hour, in SQLite."""
