"""`prefixgate wake`."""

from prefixgate.gateway.cli.steering import steering_command

command = steering_command("wake", "Wake a model that is asleep or idle.")
