"""The `usage` section."""

from typing import Annotated

from msgspec import Meta

from prefixgate.config.section import Section

DEFAULT_PATH = "logs/usage.db"


class UsageSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Keep each key's usage.")] = True
    path: Annotated[str, Meta(min_length=1, description="The SQLite file.")] = DEFAULT_PATH
