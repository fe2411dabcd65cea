"""A record's warnings in words, for `explain`, `failures` and the status page."""

import json

from prefixgate.gateway.tokenlog.record import Record

_MEANINGS = {
    "aborted": "An operator's pause aborted it.",
    "cache_skipped": "It asks for the prompt's logprobs, so the engine computed all of the prompt.",
    "cancelled": "The client left before the reply had ended.",
    "double_bos": "The prompt begins with two BOS tokens. `tokens.double_bos: fix` prevents that.",
    "double_bos_fixed": "The prompt had its own BOS token, so the engine was told to add none.",
    "engine_error": "The error came from the engine, not from the gateway.",
    "ids_unavailable": "The prompt's ids are not known.",
    "incomplete": "The stream broke off after it had begun.",
    "missing_bos": "The prompt does not begin with the BOS token that this model expects.",
    "mixed_weights": "The model's weights changed while it ran.",
    "not_tokenized": "The gateway could not tokenise the prompt, and routed it without its ids.",
    "prefill_failed": "It was served without that prefill.",
    "resumed": "The stream went on at another replica.",
    "resumed_from_text": "It went on from its text, so the output's ids may not be the model's.",
    "retried": "It was sent again.",
    "sampled_out": "`token_log.sample` left its ids out.",
    "tokenizer_drift": "The gateway's tokenizer gave other ids than the engine's.",
    "unreadable_prompt": "The gateway could not read the prompt, and routed it by load alone.",
}


def in_words(warning: str, record: Record) -> str:
    """Empty if the record's `error` says it all."""
    meaning = _MEANINGS.get(warning, "")
    match record.details.get(warning):
        case None | {"status": _}:
            return meaning
        case {"message": message}:
            return "" if message == record.error else str(message)
        case {"reason": reason}:
            return f"{meaning.removesuffix('.')}: {reason}."
        case {"position": position}:
            return f"{meaning.removesuffix('.')}, from token {position} on."
        case {"changed_after_tokens": tokens}:
            return f"{meaning.removesuffix('.')}, after this many tokens of output: {tokens}."
        case list(events):
            return " ".join([*map(str, events), meaning])
        case other:
            return f"{meaning} {json.dumps(other)}".lstrip()


def failure_of(record: Record) -> str | None:
    """What its client was told, if that was an error. Early releases noted less."""
    if record.error:
        return record.error
    if record.status < 400 and "engine_error" not in record.warnings:
        return None
    told = (in_words(warning, record) for warning in record.warnings)
    return next(filter(None, told), "No cause was recorded.")
