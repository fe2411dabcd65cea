"""Every tuned number of the scheduler, with its unit and where it comes from.

"Simulated" means chosen in the fleet simulator, over all its workloads and both engine models.
"Judged" means set by reasoning, with results that hardly depend on it.
"""

# Speeds

# The first guesses are for a mid-sized model on a data-centre GPU. They are the seconds for a
# request, a token of prefill, a step, and a token of context in a step.
REQUEST_S, PREFILL_S, STEP_S, CONTEXT_S = 0.02, 4e-5, 0.01, 4e-8
HOST_S, DISK_S = 5.2e-6, 26e-6  # Loading a token of 131 kB takes this long, at 25 and 5 GB/s.
LEARNED_LOAD_TOKENS = 1024  # Until a tier has loaded so many, its speed is a guess. Judged.
DOUBLING_POSITION = 32768  # Attention doubles a token's cost here, for dense models of 7 to 70B.
TIME_NOISE = 0.15  # This is the variance of the logarithm of one observed time. Simulated.
SPEED_DRIFT = 0.0005  # Each observation adds this to a variance, so learning goes on. Simulated.
# By GPUs' data sheets, reading a token's KV costs at most this share of computing it.
MAX_CONTEXT_SHARE = 1 / 400
JITTER_S = 0.05  # Differences this small say more about the network than an engine. Judged.
UNQUEUED = 0.25  # A wait in the engine of this share of its prefill shows no backlog. Simulated.
RETRY_SLOW = 20  # A slow engine is tried again after this many rounds of the fleet. Judged.

# The `cost` rule (all simulated)

STALL = 0.25  # This weighs the time for which a prefill stalls each running sequence.
DECODE = 1.5  # This weighs slower steps. It is above 1, since later requests suffer them too.
FETCH = 5.0  # This weighs the time of a load, which also holds up later loads and GPU memory.
SEQUENCE_TOKENS = 400  # A sequence slows a step as much as this many tokens of context.
SEQUENCE_WORK = 128  # A sequence takes as much compute as this many tokens of prefill.
WARM_S = 20.0  # A prefix last used this long ago is half as likely to be wanted again.
HINT = 0.9  # Only this share of a prefill counts on a session's last engine.

# Adapters (judged)

ADAPTER_S = 0.5  # Reading one of some 100 MB and copying it to the GPU takes this long.
ADAPTER_SLOTS = 16  # An engine whose flags are unknown is taken to keep this many in memory.

# Hot prefixes (simulated)

HOT_WINDOW = 16  # Shares are taken over about this many new conversations for each engine.
TOKENS_PER_PROOF = 8192  # A prefix is copied only after one more use for each this many tokens.
TRIVIAL_TOKENS = 128  # A match this short, like a default system prompt, is not worth crowding for.

# The queue (simulated)

OVERTAKE = 20  # A job yields to later ones for this many times the engine time that it needs.
LATE_YIELDS_S = 20.0  # A job that can no longer be in time yields to later ones for this long.
# With more jobs than this for each engine, they are scored again only if an engine is idle.
SHORT_QUEUE = 4
# From this many jobs for each engine, the longest prefills yield for longer; at twice it, in full.
LONG_QUEUE = 2
# A prefill's place among the recent ones, from 0 to 1, is raised to this power.
LONGEST_FEW = 8
RESCORE_S, RESCORE_STEPS = 0.25, 16  # A job looks for another engine after the longer of these.
BATCH_STEPS = 12  # Prefill may always add up to the time of this many bare steps.
FULL = 0.5  # A cache counts as full only if its own gauge shows this share in use.
LONG_WORK = 2048  # A prefill of fewer tokens stalls nobody for long.
# A prefill that takes at least REST_FROM_STEPS steps waits after the one before it, for this share
# of its own time and at most REST_STEPS steps. See `gates.reply_just_begun`.
REST_SHARE, REST_FROM_STEPS, REST_STEPS = 0.3, 10, 48

# Prefill apart from decode

SPLIT_TOKENS = 256  # Fewer take a GPU about one step, which a second request costs too. Judged.
SPLIT_STALL = 4.0  # This weighs the time that each of a decoder's sequences would stall. Simulated.
PULL_SHARE = HOST_S / PREFILL_S  # A token's transfer is first taken for this share of its prefill.
PULLS_FRESH_S = 60.0  # A transfer's time counts for this long. Judged.

# Fair shares and sequence slots (judged; those for a light account are simulated)

MOST_OWED_S = 30.0  # An account whose jobs waited is owed at most this much of the fleet's time.
OUTPUT_RATE = 0.2  # One reply has this weight in an account's expected output.
LIGHT_S = 30.0  # For this long after a light account's job, no prefill is sent ahead of time.
LIGHT_BATCH_STEPS = 3  # Prefills may then still go together, up to the time of this many steps.
SETTLING_STEPS = 8  # A first token is awaited for at most this many steps beyond its time.
UNSEEN_SLACK = 0.15  # A prefill that will show no first token is given this share more time.
SLOTS_TRIED = 32  # Keys may send this many sequences to an engine that has not shown its limit.
ROOMY = 0.7  # With less of its cache in use, what waits in an engine does not wait for memory.
SLOTS_RETEST_S = 60.0  # A learned limit is tested after this long.

# Background work (simulated)

HEADROOM = 0.1  # It leaves this share of an engine's slots and memory free.
FULLEST = 0.98  # It is stopped when an online job takes an engine's memory beyond this share.
# Beside it, an online reply may take this share of its target for each token, or this many times
# its time alone if that is longer.
TARGET_SHARE, SLOWDOWN = 0.45, 1.25
DECODE_SHARE = 0.85  # Steps may take this share of that time. Prefills get the rest.
LEAST_PREFILL_SHARE = 0.05
YIELD_STEPS = 2  # A prefill that would keep an online job waiting for more steps is stopped.
YIELD_S = 0.5  # A job that can be stopped is gone by then. Judged.
OVERDUE = 2  # A first token is overdue after this many times its expected wait. Judged.
OVERDUE_JOBS = 2  # So many may wait in an engine, whose gauges then show its limit of slots.
SESSION_FILL = 0.85  # Warm sessions, and all that is newer, may fill this share of a cache.
# New sessions are packed onto engines up to this share of their caches, unless a step there takes
# this share of the target, or a prefill has this many seconds to go.
PACKED_FILL, PACKED_SHARE, PACKED_WAIT_S = 0.75, 0.5, 0.5
STOCK_S = 0.5  # The sessions are counted this often.
# First turns are kept warm while this share of online turns continues a session. One turn has
# this weight in that share. Judged.
CONTINUED_SHARE, CONTINUED_RATE = 0.2, 0.02
BACKGROUND_OUTPUT, BACKGROUND_OUTPUT_RATE = 256.0, 0.05  # A first guess, and a reply's weight.
WAKE_SHARE = 0.5  # It wakes an idle model once this share of its time has passed. Judged.

# The index (judged)

EVENTS_LATE_S = 2.0  # A request's events may still come this long after its reply.
LRU_SLACK = 1.25  # Where events report evictions, prompts are kept for this many times the cache.
UNANNOUNCED_TOKENS = 1 << 18  # A cache of unknown size gets this much room for prompts in flight.
# A tier of unknown size is taken to hold this many times a GPU's cache, for each engine.
HOST_GUESS, DISK_GUESS = 4, 8
TRUST_RATE = 0.1  # One reply has this weight in a tier's trust.
TRUSTED = 0.8  # Placement discounts matches once replies confirm less than this share of them.
MISSES_OF_A_RESET = 3  # This many complete misses in a row show that a tier was reset.
# A hit that exceeds the match by this share of the prompt, and by this many tokens, is a surprise.
SURPRISE, SURPRISE_TOKENS = 0.25, 256
TEXT_NOISE = 0.1  # A difference within this share of a prompt says nothing about a further tier.
ROUGH_TEXT = 5  # The tokens in a part of a text can be overestimated almost this many times.
RATIO_DECAY = 0.98  # With each reply, earlier ones keep this weight in the tokens for a byte.
REUSE_RATE = 0.25  # One reply has this weight in the share of outputs that next turns hit.

# Load that bypasses the gateway (judged)

GAUGES_STALE_S = 10.0  # An engine's gauges count for this long.
LASTING_S = 30.0  # Outside load is no passing probe once the gauges have shown it for this long.
