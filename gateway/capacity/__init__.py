"""From a token log to answers about capacity: `simulate --log`, `plan` and `tune` use this."""
