"""`prefixgate sleep`."""

import click

from prefixgate.gateway.cli.steering import mode_option, steering_command

command = steering_command(
    "sleep",
    "Free a model's GPU memory. New requests wait.",
    mode_option("wait"),
    click.option("--level", type=click.IntRange(1, 2), help="2 drops the weights too."),
)
