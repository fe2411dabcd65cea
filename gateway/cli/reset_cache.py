"""`prefixgate reset-cache`."""

from prefixgate.gateway.cli.steering import steering_command

command = steering_command("reset-cache", "Empty a model's caches, on every tier.")
