"""`prefixgate load-weights`."""

import click

from prefixgate.gateway.cli.steering import mode_option, steering_command

command = steering_command(
    "load-weights",
    "Give a model new weights from PATH, as its engines see that.",
    click.argument("path"),
    click.option("--version", metavar="NAME", help="Their name. Default: the next number."),
    click.option("--force", is_flag=True, help="You have emptied the engines' own disk tiers."),
    mode_option("keep"),
    route="weights/reload",
)
