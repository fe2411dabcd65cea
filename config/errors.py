"""The error for settings that cannot be used."""


class SettingsError(Exception):
    """The message says what is wrong, where, and what to do. Commands print it and exit with 2."""
