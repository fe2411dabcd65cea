"""Whatever the order of messages, each job leaves once and only for a replica that is ready."""

import json
from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from prefixgate.config.routing import RoutingSettings
from prefixgate.routing.messages import (
    BlocksCopied,
    BlocksRemoved,
    CacheCleared,
    EngineLoad,
    Expired,
    Job,
    Medium,
    Outcome,
    QueueFull,
    ReplicaInfo,
)
from prefixgate.routing.policies import BUILT_IN
from prefixgate.routing.scheduler import Scheduler
from tests.routing.scheduling.support import as_text, as_tokens, hashes, reply, stored

_LIMITS = {"hashing": "token", "max_index_blocks": 300, "max_queue": 8, "queue_threshold_s": 0.01}
_names = st.sampled_from("ABC")
_prompts = st.lists(st.sampled_from([[1] * 5, [2] * 64, [3] * 700]), max_size=3).map(
    lambda parts: [id_ for part in parts for id_ in part]
)


class Fleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(RoutingSettings(**_LIMITS))
        self.now = 0.0
        self.ready, self.waiting, self.leases, self.counted = set(), [], [], set()
        self.prompts = {}
        self.change("A", ready=True, generation=0, events=True, capacity=1500)

    def take(self, item):
        assert not isinstance(item, Expired) or not self.ready
        if not isinstance(item, Expired):
            assert item.replica in self.ready
            assert 0 <= item.match <= 1
            json.dumps(item.decision, allow_nan=False)
            self.leases.append(item)
            self.counted.add(item)

    @rule(prompt=_prompts, hashed=st.sampled_from([as_text, as_tokens]), rank=st.integers(-2, 2))
    def submit(self, prompt, hashed, rank):
        job = Job(
            hashed(prompt), priority=rank, session=f"s{rank}", avoid=frozenset("A"[: rank % 2])
        )
        self.prompts[job] = prompt
        try:
            lease = self.scheduler.submit(job, self.now)
        except QueueFull:
            assert len(self.waiting) == _LIMITS["max_queue"]
        else:
            self.take(lease) if lease else self.waiting.append(job)

    @precondition(lambda self: self.waiting)
    @rule()
    def withdraw(self):
        self.scheduler.withdraw(self.waiting.pop(len(self.waiting) // 2))

    @precondition(lambda self: self.leases)
    @rule(pick=st.integers(0, 9))
    def stream(self, pick):
        lease = self.leases[pick % len(self.leases)]
        self.scheduler.first_token(lease, self.now)
        event = stored(
            self.prompts[lease.job],
            first=pick % 2 * (len(self.prompts[lease.job]) > 16),
            label=lease.label,
        )
        self.scheduler.cache_events(lease.replica, [event], self.now)
        self.scheduler.progress(lease, 32, self.now)

    @precondition(lambda self: self.leases)
    @rule(pick=st.integers(0, 9), cached=st.sampled_from([None, 0, 700]), fails=st.booleans())
    def finish(self, pick, cached, fails):
        lease = self.leases.pop(pick % len(self.leases))
        self.counted.discard(lease)
        outcome = Outcome() if fails else reply(self.prompts[lease.job], cached)
        self.scheduler.done(lease, outcome, self.now)

    @rule(
        name=_names,
        ready=st.booleans(),
        generation=st.integers(0, 1),
        events=st.booleans(),
        capacity=st.sampled_from([None, 100, 1500]),
        host=st.sampled_from([None, 0, 3000]),
    )
    def change(self, name, ready, generation, events, capacity, host=None):
        info = ReplicaInfo(name, ready, generation, 16, capacity, events, name, host)
        self.scheduler.replica_changed(info, self.now)
        (self.ready.add if ready else self.ready.discard)(name)

    @rule(name=_names)
    def remove(self, name):
        self.scheduler.replica_removed(name, self.now)
        self.ready.discard(name)
        self.counted = {lease for lease in self.counted if lease.replica != name}

    @rule(name=_names, prompt=_prompts, kind=st.integers(0, 4), running=st.integers(0, 9))
    def report(self, name, prompt, kind, running):
        medium, names = list(Medium)[running % 4], hashes(prompt)
        copied = BlocksCopied(names, list(Medium)[1 + running % 3])
        event = [
            stored(prompt),
            copied,
            BlocksRemoved(names, medium),
            CacheCleared(),
            CacheCleared(only_gpu=True),
        ][kind]
        self.scheduler.cache_events(name, [event], self.now)
        self.scheduler.engine_load(name, EngineLoad(running, 0, running / 9), self.now)

    @rule(policy=st.sampled_from(list(BUILT_IN)), queue=st.sampled_from(["auto", "off"]))
    def configure(self, policy, queue):
        self.scheduler.configure(RoutingSettings(policy=policy, queue=queue, **_LIMITS))

    @rule()
    def hand_over(self):
        self.scheduler.restore(self.scheduler.export(self.now), self.now)

    @rule(seconds=st.sampled_from([0, 0.01, 2]))
    def tick(self, seconds):
        self.now += seconds
        for item in self.scheduler.due(self.now):
            self.waiting.remove(item.job)
            self.take(item)

    @invariant()
    def counts_agree(self):
        open_on = Counter(lease.replica for lease in self.counted)
        assert all(self.scheduler.in_flight(name) == open_on[name] for name in "ABC")
        assert self.scheduler.waiting == len(self.waiting)
        assert (self.scheduler.next_due is None) == (not self.waiting)
        assert 0 <= self.scheduler.indexed_blocks() <= _LIMITS["max_index_blocks"]

    def teardown(self):
        """Nothing starves, and nothing is left behind."""
        self.change("B", ready=True, generation=0, events=False, capacity=None)
        while self.waiting or self.leases:
            while self.leases:
                self.finish(0, None, fails=False)
            self.tick(max(0, (self.scheduler.next_due or 0) - self.now))
        for name in "ABC":
            self.remove(name)
        assert self.scheduler.indexed_blocks() == 0


TestFleet = Fleet.TestCase
