"""The `prefixgate` command."""
