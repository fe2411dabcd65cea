"""One gateway as one or several processes: starting, reloading, replacing and taking over."""
