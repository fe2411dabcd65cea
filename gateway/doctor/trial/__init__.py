"""A first run: the doctor's checks, and then a small fleet behind a gateway of its own."""
