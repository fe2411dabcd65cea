"""Says whether all is well and, if it is not, what is wrong.

The verdict is a pure function of the figures in `/admin/status`. The status page and
`prefixgate status` both show its sentences as they are, so the two cannot disagree.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from prefixgate.gateway.core.slow_replicas import FEWEST_REQUESTS, SLOW, Figures
from prefixgate.gateway.timespec import span_in_words, unix_time
from prefixgate.replicas.replica import JUST_STARTING
from prefixgate.replicas.wording import some

Level = Literal["error", "warning", "note"]  # A note is worth knowing, but is no problem.

_LEVELS: tuple[Level, ...] = ("error", "warning", "note")
_NAMED = 3  # Of findings that are alike, this many are given and the rest are counted.

# These limits were set by reasoning, so that chance alone raises no alarm.
_FAILED_FOR_WARNING, _FAILED_FOR_ERROR = 0.01, 0.2  # Shares of a model's requests that got a 5xx.
_FEWEST = 10  # A share of fewer requests than this says little.
_IN_TIME = 0.9  # The shipped alert on targets has the same limit.
_SHORTEST_QUEUE = 4  # Fewer waiting requests than this are no queue.
_BACKLOG_EACH = 4  # A backlog that is partly in the engines needs this many for each replica.
# A queue counts once its oldest request has waited this share of the first token's target. One that
# a single key has filled counts sooner, because its cause is known.
_LONG_WAIT, _FLOOD_WAIT = 0.5, 0.2
_MOST = 2 / 3  # A key with this share of a queue, or of the tokens, has most of it.
_LONG_HOLD_S = 60  # A pause is routine in training, until requests have waited this long.


class Finding(NamedTuple):
    level: Level
    kind: str  # Programs may rely on this, but not on the wording.
    subject: str | None  # The model, replica, key or batch that it is about.
    text: str


def verdict_on(status: Figures) -> Figures:
    """The worst findings come first."""
    found = [*_of_gateway(status), *_of_keys(status), *_of_batches(status["batches"])]
    replicas = defaultdict[str, list[Figures]](list)
    for replica in status["replicas"]:
        replicas[replica["model"]].append(replica)
    for model in status["models"]:
        found += _of_model(model, replicas[model["name"]], status)
        for replica in replicas[model["name"]]:
            found += _of_replica(replica, model, status)
    found.sort(key=lambda it: _LEVELS.index(it.level))
    problems = sum(it.level != "note" for it in found)
    return {
        "level": found[0].level if problems else "ok",
        "headline": _headline(problems),
        "summary": _summary(status),
        "findings": [it._asdict() for it in _shortened(found)],
    }


def _headline(problems: int) -> str:
    if not problems:
        return "All is well."
    return f"{some(problems, 'thing')} {'needs' if problems == 1 else 'need'} attention."


def _summary(status: Figures) -> str:
    states, traffic = [replica["state"] for replica in status["replicas"]], status["traffic"]
    ready = states.count("ready")
    verb = "is" if 1 in (ready, len(states)) else "are"
    fleet = f"{ready:,} of {some(len(states), 'replica')} {verb} ready."
    if not traffic["requests"]:
        return f"{fleet} No request has ended {_lately(status)}."
    ended = f"{fleet} {some(traffic['requests'], 'request')} ended {_lately(status)}"
    share = traffic["in_time"]
    return f"{ended}." if share is None else f"{ended}, and the share in time is {share:.1%}."


def _shortened(found: Iterable[Finding]) -> Iterator[Finding]:
    alike = defaultdict[tuple[Level, str], list[Finding]](list)
    for finding in found:
        alike[finding.level, finding.kind].append(finding)
    for (level, kind), findings in alike.items():
        if len(findings) <= _NAMED + 1:
            yield from findings
        else:
            yield from findings[:_NAMED]
            more = len(findings) - _NAMED
            yield Finding(level, kind, None, f"There are {more:,} more of this kind.")


def _of_gateway(status: Figures) -> Iterator[Finding]:
    settings, log = status["settings"], status["token_log"]
    if status["state"] == "draining":
        text = "This gateway is stopping, and takes no new requests."
        yield Finding("warning", "draining", None, text)
    if settings["problem"]:
        text = f"The settings file {settings['path']} is NOT in force: {settings['problem']}"
        yield Finding("error", "settings", None, text)
    if differing := settings["differing_files"]:
        text = f"The settings files of these gateways are not in force: {', '.join(differing)}."
        yield Finding("warning", "settings", None, text)
    if missing := status["gateways_missing"]:
        text = f"The cluster is missing {some(missing, 'gateway')} that `cluster.peers` lists."
        yield Finding("warning", "gateways_missing", None, text)
    for problem in status["ray_problems"] or ():
        yield Finding("warning", "ray", None, problem)
    if log["dropped"]:
        text = f"The token log has dropped {some(log['dropped'], 'record')} since the start."
        yield Finding("warning" if log["dropping"] else "note", "token_log", None, text)


def _of_keys(status: Figures) -> Iterator[Finding]:
    traffic, lately = status["traffic"], _lately(status)
    for key in status["key_traffic"]:
        if key["throttled"] >= max(_FEWEST, key["requests"] / 2):
            text = (
                f"The key {key['name']} sends more than its limits or the queue allow: "
                f"{key['throttled']:,} of its {key['requests']:,} requests got a 429 {lately}."
            )
            yield Finding("warning", "key_throttled", key["name"], text)
    if count := traffic["unauthorized"]:
        text = f"{some(count, 'request')} had no valid key {lately}."
        yield Finding("note", "unauthorized", None, text)
    if count := traffic["refused"] - sum(it["traffic"]["refused"] for it in status["models"]):
        text = (
            f"{some(count, 'request')} got a 4xx before reaching any model {lately}. "
            "`prefixgate failures` says why."
        )
        yield Finding("note", "refused", None, text)


def _of_batches(batches: Figures) -> Iterator[Finding]:
    if batches["problem"]:
        yield Finding("warning", "batches", None, batches["problem"])
    for batch in batches["oldest"]:
        if batch["problem"]:
            text = f"The batch {batch['id']} is held up. {batch['problem']}"
            yield Finding("warning", "batch_held", batch["id"], text)


def _of_model(model: Figures, replicas: list[Figures], status: Figures) -> Iterator[Finding]:
    name, state = model["name"], model["state"]
    queued = f" {_queue(model)}" if model["queued"] else ""
    if model["problem"]:
        yield Finding("error", "model", name, model["problem"])
    elif state == "failing":
        text = f"The model {name} fails its requests on every replica that is up."
        yield Finding("error", "model_failing", name, text)
    elif state == "not ready":
        text = f"The model {name} has no replica that is ready.{queued}"
        yield Finding("error", "model_not_ready", name, text)
    elif state == "starting":
        why = min(filter(None, map(_obstacle, replicas)), default=None)
        obstacle = f" One of its replicas is held up. {why}" if why else ""
        text = f"The model {name} is starting, and cannot serve yet.{queued}{obstacle}"
        yield Finding("warning", "model_starting", name, text)
    elif state in ("paused", "asleep", "updating", "waking"):
        level: Level = "warning" if model["longest_wait_s"] > _LONG_HOLD_S else "note"
        how = "getting new weights" if state == "updating" else state
        yield Finding(level, "model_held", name, f"The model {name} is {how}.{queued}")
    if state != "failing":
        yield from _of_failures(model, status)
    if state == "ready":
        yield from _of_load(model, replicas, status)
    if model["unused_settings"]:
        yield Finding("note", "unused_settings", name, model["unused_settings"])


def _of_failures(model: Figures, status: Figures) -> Iterator[Finding]:
    name, failed, requests = model["name"], model["traffic"]["errors"], model["traffic"]["requests"]
    if failed:
        level: Level = "warning" if failed >= _FAILED_FOR_WARNING * requests else "note"
        if failed >= max(_FAILED_FOR_ERROR * requests, _FEWEST):
            level = "error"
        text = f"{failed:,} of {some(requests, 'request')} for {name} failed {_lately(status)}."
        yield Finding(level, "requests_failed", name, text)


def _of_load(model: Figures, replicas: list[Figures], status: Figures) -> Iterator[Finding]:
    """A flood, a long queue and missed targets are one problem, so only the first is told."""
    name, traffic = model["name"], model["traffic"]
    ready = sum(it["state"] == "ready" and it["role"] != "prefill" for it in replicas)
    late = round(traffic["judged"] * (1 - (traffic["in_time"] or 0))) - traffic["errors"]
    wanted = model["replicas_wanted"]
    advice = f" Its load wants {wanted:,} replicas, and it has {ready:,}." if wanted > ready else ""
    if flood := _flood(model, ready, status):
        yield flood
    elif _has_queue(model, ready, _LONG_WAIT):
        text = f"The model {name} is overloaded. {_queue(model)}{advice}"
        yield Finding("warning", "overloaded", name, text)
    elif late >= _FEWEST and traffic["in_time"] < _IN_TIME:
        text = (
            f"The model {name} misses its targets: {traffic['in_time']:.1%} of its requests "
            f"were in time {_lately(status)}.{_heaviest_key(status)}{advice}"
        )
        yield Finding("warning", "targets_missed", name, text)


def _has_queue(model: Figures, ready: int, share_of_target: float) -> bool:
    is_slow = model["longest_wait_s"] >= share_of_target * model["targets"]["first_token_s"]
    return bool(is_slow and model["queued"] >= max(_SHORTEST_QUEUE, ready))


def _flood(model: Figures, ready: int, status: Figures) -> Finding | None:
    """A backlog may be in the gateway, where each key's part of it is known, or in the engines."""
    target_s, queued = model["targets"]["first_token_s"], Counter[str](model["queued_by_key"])
    backlog = model["queued"] + model["queued_in_engines"]
    first_token_s = (model["traffic"]["first_token_p95_ms"] or 0) / 1000
    if _has_queue(model, ready, _FLOOD_WAIT):
        counts, oldest = queued, span_in_words(model["longest_wait_s"])
        which = f"requests in the queue, where the oldest has waited {oldest}"
    elif backlog >= _BACKLOG_EACH * ready and first_token_s >= _LONG_WAIT * target_s:
        counts = queued + Counter(model["in_flight_by_key"])
        which = "open requests, and many of them wait for their turn"
    else:
        return None
    if (key := _key_with_most(counts, status)) is None:
        return None
    part = "all" if counts[key] == counts.total() else f"{counts[key]:,} of the"
    text = f"The key {key} is flooding {model['name']}. It has {part} {counts.total():,} {which}."
    return Finding("warning", "key_flooding", key, text)


def _key_with_most(counts: Counter[str], status: Figures) -> str | None:
    """The key that has most of these requests, unless its weight entitles it to that many.

    Weights only divide a fleet among active keys, so they do not excuse a key that is alone.
    """
    if not counts or len(status["keys"]) < 2:
        return None
    [(key, count)] = counts.most_common(1)
    weights = {it["name"]: it["weight"] or 0 for it in status["key_traffic"]}
    entitled = weights[key] / (sum(weights.values()) or 1) if len(weights) > 1 else 0
    return key if count / counts.total() > max(_MOST, entitled) else None


def _heaviest_key(status: Figures) -> str:
    heavy = [key for key in status["key_traffic"] if (key["share"] or 0) > _MOST]
    if not heavy or len(status["keys"]) < 2 or len(status["models"]) > 1:
        return ""
    return f" The key {heavy[0]['name']} used {heavy[0]['share']:.0%} of the tokens."


def _of_replica(replica: Figures, model: Figures, status: Figures) -> Iterator[Finding]:
    name, state, failure = replica["id"], replica["state"], replica["last_failure"]
    problem = replica["problem"] or ""
    failed_s = _age_s(failure["time"], status) if failure else None
    if state == "failed":
        since = "" if failed_s is None else f" It failed {span_in_words(failed_s)} ago."
        text = f"The replica {name} is down. {problem}{since}"
        yield Finding("warning", "replica_failed", name, text)
    elif state == "failing":
        yield Finding(
            "warning", "replica_failing", name, f"The replica {name} is failing. {problem}"
        )
    elif state == "paused" and not model["held"]:
        text = f"The replica {name} gets no requests. {problem}"
        yield Finding("warning", "replica_paused", name, text)
    elif slow := replica["slow"]:
        own, usual = slow["token_ms"], slow["usual_token_ms"]
        text = (
            f"The replica {name} is slow. A token takes {own:,.1f} ms there and {usual:,.1f} ms on "
            f"the others{', counting the prefill' if slow['with_prefill'] else ''}."
        )
        yield Finding("warning", "replica_slow", name, text)
    elif failed_s is not None and failed_s < status["window_s"]:
        text = (
            f"The replica {name} failed {span_in_words(failed_s)} ago, and is now {state}. "
            f"The cause was: {failure['cause']}"
        )
        level: Level = "warning" if state == "starting" else "note"
        yield Finding(level, "replica_restarted", name, text)
    elif model["state"] != "starting" and (why := _obstacle(replica)):
        text = f"The replica {name} cannot start yet. {why}"
        yield Finding("warning", "replica_held_up", name, text)
    elif count := replica["traffic"]["failed_attempts"]:
        text = (
            f"{some(count, 'attempt')} failed on the replica {name} {_lately(status)}. "
            f"{replica['traffic']['last_error']}"
        )
        # A request counts under its decoder, so a prefill replica has no count of its own.
        requests = (model if replica["role"] == "prefill" else replica)["traffic"]["requests"]
        often = count >= max(_FEWEST, _FAILED_FOR_ERROR * requests)
        yield Finding("warning" if often else "note", "attempts_failed", name, text)
    elif state == "ready" and replica["role"] != "prefill" and _is_shunned(replica, model):
        text = f"The replica {name} gets hardly any requests, and was slow when it last had some."
        yield Finding("note", "replica_was_slow", name, text)


def _obstacle(replica: Figures) -> str | None:
    """Return what holds up a replica's start, such as a lack of GPUs."""
    is_held_up = replica["state"] == "starting" and replica["problem"] != JUST_STARTING
    return replica["problem"] if is_held_up else None


def _is_shunned(replica: Figures, model: Figures) -> bool:
    """Too few requests reach it to show whether it is still slow."""
    is_quiet = replica["traffic"]["requests"] < FEWEST_REQUESTS
    was_slow = (replica["learned_time"] or 1) >= SLOW
    return bool(is_quiet and was_slow and model["traffic"]["requests"] >= _FEWEST)


def _queue(model: Figures) -> str:
    count, waited = model["queued"], span_in_words(model["longest_wait_s"])
    if count == 1:
        return f"1 request has waited {waited} for it."
    text = f"{count:,} requests wait for it, and the oldest has waited {waited}."
    if model["sessions"]["waiting"]:
        text += f" Of them, {model['sessions']['waiting']:,} wait for their session to get a place."
    return text


def _lately(status: Figures) -> str:
    """A new core knows nothing of the requests before it."""
    if status["uptime_s"] < status["window_s"]:
        return f"in the {span_in_words(max(status['uptime_s'], 1))} since the start"
    return f"in the last {status['window_s']} s"


def _age_s(time: str, status: Figures) -> float:
    return (unix_time(status["time"]) or 0) - (unix_time(time) or 0)
