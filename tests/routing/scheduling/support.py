"""A scheduler with a clock that the test moves, and prompts made to measure."""

from random import Random

from msgspec import Raw, msgpack

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.messages import BlocksCopied, BlocksStored, Job, Outcome, ReplicaInfo
from prefixgate.routing.prompt.hashing import root_key, string_prefix, token_prefix
from prefixgate.routing.scheduler import Scheduler

ROOT = root_key("model")
SILENT = Outcome(completed=True, prefilled=True)  # From a replica that reports nothing.


def ids(name, count):
    return Random(name).choices(range(50_000), k=count)


def as_tokens(tokens, root=ROOT):
    return token_prefix(tokens, 16, root)


def as_text(tokens, root=ROOT):
    return string_prefix(b"".join(id_.to_bytes(4) for id_ in tokens), 256, root)


def reply(tokens, cached=None, output=20):
    return Outcome(True, True, len(tokens), cached, output)


def hashes(tokens, block=16):
    """An engine's own hash for each whole block."""
    return [hash(tuple(tokens[:end])) % 2**64 for end in range(block, len(tokens) + 1, block)]


def stored(tokens, block=16, first=0, root=ROOT, label=""):
    names = hashes(tokens, block)
    parent = names[first - 1] if first else None
    raw = Raw(msgpack.encode(tokens[first * block : len(names) * block]))
    return BlocksStored(names[first:], parent, raw, block, root, label)


class Bench:
    def __init__(self, replicas="ABC", info=None, **settings):
        self.scheduler = Scheduler(RoutingSettings(**settings))
        self.now = 0.0
        for name in replicas:
            self.scheduler.replica_changed(
                ReplicaInfo(name, True, url=name, **(info or {})), self.now
            )

    def submit(self, prefix, on=None, **job):
        only = None if on is None else frozenset([on])
        return self.scheduler.submit(Job(prefix, only=only, **job), self.now)

    def serve(self, prefix, on=None, outcome=SILENT, seconds=0.01, **job):
        lease = self.submit(prefix, on, **job)
        self.now += seconds
        if lease.job.streamed:
            self.scheduler.first_token(lease, self.now)
        self.scheduler.done(lease, outcome, self.now)
        return lease

    def store(self, hashed, tokens, on, *media, first=0, block=16, cached=None):
        """Serves a prompt with its labelled events, and lets the time for late ones pass."""
        lease = self.submit(hashed(tokens), on)
        copies = [BlocksCopied(hashes(tokens, block)[::-1], medium) for medium in media]
        self.events(on, stored(tokens, block, first, label=lease.label), *copies)
        self.scheduler.done(lease, reply(tokens, cached, output=1), self.now)
        self.now += 10
        return lease

    def tiers(self, prefix, on):
        return list(self.preview(prefix, on).expected_tiers.values())

    def preview(self, prefix, on=None, **job):
        only = None if on is None else frozenset([on])
        return self.scheduler.preview(Job(prefix, only=only, **job), self.now)

    def cached(self, prefix, on):
        return self.preview(prefix, on).expected_cached_tokens

    def events(self, replica, *events):
        self.scheduler.cache_events(replica, list(events), self.now)

    def drain(self):
        """Moves the clock until nothing waits, while no reply comes."""
        left = []
        while (due := self.scheduler.next_due) is not None:
            self.now = max(self.now, due)
            left += self.scheduler.due(self.now)
        return left
