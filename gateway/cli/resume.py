"""`prefixgate resume`."""

from prefixgate.gateway.cli.steering import steering_command

command = steering_command("resume", "Let a paused model go on.")
