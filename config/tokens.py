"""The `tokens` and `token_log` sections."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.section import Section


class TokenSettings(Section, frozen=True, kw_only=True):
    double_bos: Annotated[
        Literal["fix", "warn", "reject"],
        Meta(description="What to do with a prompt that would start with two BOS tokens."),
    ] = "fix"


class TokenLogSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Write the token log.")] = True
    path: Annotated[str, Meta(min_length=1, description="The current file.")] = "logs/tokens.jsonl"
    max_total_mb: Annotated[
        float, Meta(gt=0, description="Cap in MiB, with the rotated, compressed files.")
    ] = 2048
    sample: Annotated[
        float, Meta(ge=0, le=1, description="Share of records that keep their ids.")
    ] = 1
    output_ids: Annotated[bool, Meta(description="Log the generated ids too.")] = False
