"""Why tokens miss the cache. Each name is part of `report --json`."""

from enum import StrEnum


class Cause(StrEnum):
    EVICTED = "evicted"
    RESTARTED = "replica_restarted"
    ELSEWHERE = "sent_elsewhere"
    OTHER_SALT = "other_salt"
    OTHER_IMAGE = "other_image"
    TIMESTAMP = "timestamp"
    REORDERED = "reordered_tools"
    REWRITTEN = "rewritten_history"
    DOUBLE_BOS = "double_bos"
    NEW = "new_content"
    PARTIAL_BLOCK = "partial_block"
    SKIPPED = "cache_skipped"
    UNKNOWN = "unknown"


# What happened, and what to do about it.
EXPLANATIONS = {
    Cause.EVICTED: (
        "Evicted: this replica had the prefix, and no longer does",
        "Add a tier with `cache.host_mb` or `cache.disk`, or add replicas.",
    ),
    Cause.RESTARTED: (
        "The replica restarted, slept, got new weights or was reset since it had the prefix",
        "`prefixgate status` shows its recent failures.",
    ),
    Cause.ELSEWHERE: (
        "Sent elsewhere: another replica had been given the prefix",
        "`prefixgate explain` shows why. With `policy: cost`, raise `reuse_weight` for more hits.",
    ),
    Cause.OTHER_SALT: (
        "The same ids under another cache_salt",
        "Use one salt for all who may share a cache.",
    ),
    Cause.OTHER_IMAGE: (
        "The same ids with another image or sound",
        "Put shared text before the media, and send the same bytes each time.",
    ),
    Cause.TIMESTAMP: (
        "Prefix changed early: a timestamp, or another short value, in the system prompt",
        "Move the value to the end of the prompt, or change it less often.",
    ),
    Cause.REORDERED: (
        "Prefix changed early: reordered tools or documents",
        "Send them in one fixed order.",
    ),
    Cause.REWRITTEN: (
        "Prefix changed early: rewritten history",
        "Only append to a conversation; trim it rarely, and by a lot.",
    ),
    Cause.DOUBLE_BOS: (
        "Prefix changed early: a doubled BOS in one prompt of the two",
        "Set `tokens.double_bos: fix`, or send `add_special_tokens: false`.",
    ),
    Cause.NEW: ("New content: not seen earlier in the log", "No cache can save these."),
    Cause.PARTIAL_BLOCK: (
        "Partial block: seen before, but the engine reuses only whole blocks",
        "A smaller --block-size loses less.",
    ),
    Cause.SKIPPED: (
        "Cache skipped: the engine computes all of a prompt whose logprobs are wanted",
        "Send `prompt_logprobs` and `echo` only where they are needed.",
    ),
    Cause.UNKNOWN: (
        "Unknown: the record has no ids",
        "Its `warnings` say why; `token_log.sample: 1` keeps all ids.",
    ),
}
