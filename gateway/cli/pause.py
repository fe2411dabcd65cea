"""`prefixgate pause`."""

from prefixgate.gateway.cli.steering import mode_option, steering_command

command = steering_command("pause", "Pause a model. New requests wait.", mode_option("keep"))
