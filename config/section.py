"""What all sections of the settings share."""

from msgspec import Struct


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mapping in the settings file. Each field's `Meta.description` is its documentation."""
