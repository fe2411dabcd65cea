"""How a prompt was made from an earlier one: what it kept after their first difference."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from prefixgate.gateway.records.record import Ids, common_length

_WINDOW = 12  # Fewer equal tokens in a row are taken for chance.
_MIN_KEPT = 32
_SHORT = 48  # Tokens in a timestamp or a UUID, at most.
_EARLY = 64  # So near the start, a change is taken to be in the system prompt.
_MAX_SEARCHES = 256  # Each may scan the whole of the earlier prompt.
_MAX_PERMUTED = 8192


class Cause(StrEnum):
    """Why tokens miss the cache. Each name is part of `report --json`."""

    EVICTED = "evicted"
    RESTARTED = "replica_restarted"
    ELSEWHERE = "sent_elsewhere"
    OTHER_SALT = "other_salt"
    OTHER_IMAGE = "other_image"
    TIMESTAMP = "timestamp"
    REORDERED = "reordered_tools"
    REWRITTEN = "rewritten_history"
    DOUBLE_BOS = "double_bos"
    TOKENIZED_OTHERWISE = "tokenized_otherwise"  # These three are causes of a turn's drift.
    REASONING_STRIPPED = "reasoning_stripped"
    CALL_REWRITTEN = "call_rewritten"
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
        "Prefix changed early: a doubled BOS in one of the two prompts",
        "Set `tokens.double_bos: fix`, or send `add_special_tokens: false`.",
    ),
    Cause.TOKENIZED_OTHERWISE: (
        "Turn drift: the last reply's text was tokenised into other ids than were sampled",
        "`exact_turns: true` sends the sampled ids again.",
    ),
    Cause.REASONING_STRIPPED: (
        "Turn drift: the model's reasoning was stripped from an earlier reply",
        "`exact_turns: true` keeps it, at the cost of a longer context.",
    ),
    Cause.CALL_REWRITTEN: (
        "Turn drift: the template wrote a tool call differently from the model",
        "`exact_turns: true` sends the sampled ids again.",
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


@dataclass(slots=True, frozen=True)
class _Run:
    """Equal ids, and where they start in the earlier prompt and in the later."""

    old: int
    new: int
    length: int


@dataclass(slots=True, frozen=True)
class Edit:
    cause: Cause
    first_difference: int
    kept: int  # Tokens that the earlier prompt also had, of those that were missed.
    short_change: bytes  # If it may yet be a timestamp: its packed ids, with a few around them.


def find_edit(
    old: Ids, new: Ids, missed_from: int, forks: set[int], *, same_session: bool = True
) -> Edit | None:
    """Find the change that turns `old` into `new`, if any. At `forks`, other prompts parted too.

    Prompts of different sessions often quote the same text, so more proof is needed for them.
    """
    at = common_length(old, new)
    if len(old) - at < _WINDOW:  # The usual turn only appends, and leaves nothing to search in.
        return None
    runs = _align(old, new, at)
    kept = sum(max(0, run.new + run.length - max(run.new, missed_from)) for run in runs)
    if kept < _MIN_KEPT:
        return None
    removed, added = runs[0].old - at, runs[0].new - at
    short = max(removed, added) <= _SHORT
    if at == 1 and _doubles_start(old, new):
        cause = Cause.DOUBLE_BOS
    elif _moved(runs, at) or _permuted(old, new, runs, at):
        cause = Cause.REORDERED
    elif not (same_session or _goes_on_from(old, new, runs[-1])):
        if not (short and added):
            return None
        cause = Cause.NEW  # It is a timestamp only if its text looks like one.
    elif short and abs(removed - added) <= 8 and (at < _EARLY or at in forks):
        cause = Cause.TIMESTAMP
    elif 2 * sum(run.length for run in runs) >= min(len(old), len(new)) - at:
        cause = Cause.REWRITTEN
    else:  # Two conversations that only quote the same text.
        return None
    doubtful = short and added and cause in (Cause.REORDERED, Cause.REWRITTEN, Cause.NEW)
    change = new[max(0, at - 8) : at + added + 8].tobytes() if doubtful else b""
    return Edit(cause, at, kept, change)


def _align(old: Ids, new: Ids, start: int) -> list[_Run]:
    """The stretches of `new` that `old` has too, beyond `start` in both, in the order of `new`."""
    text = old.tobytes()
    runs: list[_Run] = []
    old_end = new_end = at = start
    for _ in range(_MAX_SEARCHES):
        window = new[at : at + _WINDOW]
        if len(window) < _WINDOW:
            break
        found = _find(text, window, old_end, len(old)) or _find(text, window, start, old_end)
        if found is None:
            at += max(_WINDOW // 2, (at - new_end) // 4)  # Hurry through a long new stretch.
            continue
        found -= _WINDOW
        back = min(at - new_end, found - start)
        back = common_length(old[found - back : found][::-1], new[at - back : at][::-1])
        run = _Run(found - back, at - back, back + common_length(old, new, found, at))
        runs.append(run)
        old_end, new_end = run.old + run.length, run.new + run.length
        at = new_end
    return runs


def _find(text: bytes, window: Ids, start: int, stop: int) -> int | None:
    """Where `window` first ends among the packed ids from `start` to `stop`."""
    width = window.itemsize
    at = text.find(window, start * width, stop * width)
    while at > 0 and at % width:
        at = text.find(window, at + 1, stop * width)
    return None if at < 0 else at // width + len(window)


def _goes_on_from(old: Ids, new: Ids, last: _Run) -> bool:
    """Whether `new` has the end of `old` and then more, as the next turn of a trimmed chat does."""
    return len(old) - last.old - last.length < _WINDOW <= len(new) - last.new - last.length


def _doubles_start(old: Ids, new: Ids) -> bool:
    return any(a[0] == a[1] and a[2:6] == b[1:5] for a, b in ((old, new), (new, old)))


def _moved(runs: list[_Run], start: int) -> bool:
    """Most of what the later prompt skipped at the first difference turns up further on."""
    skipped_to = runs[0].old
    found = covered_to = start
    for run in sorted(runs[1:], key=lambda run: run.old):
        end = min(run.old + run.length, skipped_to)
        found += max(0, end - max(run.old, covered_to))
        covered_to = max(covered_to, end)
    return found - start >= max(_WINDOW, 0.7 * (skipped_to - start))


def _permuted(old: Ids, new: Ids, runs: list[_Run], start: int) -> bool:
    """Up to where the two fall into step again, they hold the same pairs of ids.

    This finds items that are short, or so much alike that `_align` pairs them up wrongly.
    """
    in_step = [run for run in runs if abs(run.new - run.old) <= 2]
    if not in_step:
        return False
    last = max(in_step, key=lambda run: run.length)
    displaced = last.new - start - sum(run.length for run in in_step if run.new < last.new)
    if displaced < 8 or last.new - start > _MAX_PERMUTED:
        return False
    unpaired = Counter(pairwise(new[start : last.new])) - Counter(pairwise(old[start : last.old]))
    return unpaired.total() <= displaced / 4
