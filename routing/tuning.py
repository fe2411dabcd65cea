"""Every tuned number of the scheduler, with its unit and where it comes from.

"Simulated" means chosen in the fleet simulator, over all its workloads and both engine models.
"Judged" means set by reasoning, with results that hardly depend on it.
"""

# Speeds. First guesses: a mid-sized model on a data-centre GPU, 131 kB a token at 25 and 5 GB/s.
REQUEST_S, PREFILL_S, STEP_S, CONTEXT_S = 0.02, 4e-5, 0.01, 4e-8
HOST_S, DISK_S = 5.2e-6, 26e-6  # To load a token.
LEARNED_LOAD_TOKENS = 1024  # Until a tier has loaded so many, its speed is a guess. Judged.
DOUBLING_POSITION = 32768  # Attention doubles a token's cost here, for dense models of 7 to 70B.
TIME_NOISE = 0.15  # Variance of the logarithm of one observed time. Simulated.
SPEED_DRIFT = 0.0005  # Added to a variance with each observation, so learning goes on. Simulated.
MAX_CONTEXT_SHARE = 1 / 400  # Reading a token's KV, against computing it. From GPUs' data sheets.
JITTER_S = 0.05  # Differences this small say more about the network than an engine. Judged.
UNQUEUED = 0.25  # A wait in the engine of this share of its prefill shows no backlog. Simulated.
RETRY_SLOW = 20  # Rounds of the fleet after which a slow replica is tried again. Judged.

# The `cost` rule. All simulated.
STALL = 0.25  # Weight of the time that each running sequence sits out a prefill.
DECODE = 1.5  # Weight of slower steps: above 1, since those who come later suffer them too.
FETCH = 5.0  # Weight of a load's time: it also holds up later loads, and GPU memory.
SEQUENCE_TOKENS = 400  # A sequence slows a step as much as this many tokens of context,
SEQUENCE_WORK = 128  # and takes as much compute as this many tokens of prefill.
WARM_S = 20.0  # A prefix last used this long ago is half as likely to be wanted again.
HINT = 0.9  # Share of a prefill that counts on a session's last replica.

# Adapters. Judged.
ADAPTER_S = 0.5  # To read one of some 100 MB and copy it to the GPU.
ADAPTER_SLOTS = 16  # In an engine's memory, where its flags are not known.

# Hot prefixes. Simulated.
HOT_WINDOW = 16  # Shares are taken over about this many new conversations for each replica.
TOKENS_PER_PROOF = 8192  # A prefix must prove itself once more for this many before it is copied.
TRIVIAL_TOKENS = 128  # Such as a template's default system prompt: never worth crowding for.

# The queue. Simulated.
OVERTAKE = 20  # A job yields to later ones for this many times the engine time that it needs.
SHORT_QUEUE = (
    4  # Jobs for each replica. In a longer line, only an idle replica makes one look again.
)
LONG_QUEUE = 2  # Jobs waiting for each replica. At twice this, the longest yield in full.
LONGEST_FEW = 8  # A power of a prefill's place among the recent ones, from 0 to 1.
RESCORE_S, RESCORE_STEPS = 0.25, 16  # A job looks for another replica after the longer of these.
BATCH_STEPS = 12  # Prefill may always add up to the time of this many bare steps.
SETTLING_STEPS = 8  # A prefill that shows no first token is taken to be over this much late.
FULL = 0.5  # Share of a cache that its own gauge must show in use before it counts as full.
LONG_WORK = 2048  # A prefill of fewer tokens stalls nobody for long.
REST_SHARE, REST_FROM_STEPS, REST_STEPS = 0.3, 10, 48  # See `gates.reply_just_begun`.

# Prefill apart from decode.
SPLIT_TOKENS = 256  # Fewer take a GPU about one step, which a second request costs too. Judged.
SPLIT_STALL = 4.0  # Weight of the time that each of a decoder's sequences would sit out. Simulated.
PULL_SHARE = HOST_S / PREFILL_S  # First guess: a token's transfer, against its prefill.
PULLS_FRESH_S = 60.0  # For how long a transfer's time counts. Judged.

# Fair shares and sequence slots. Judged, and those for a light account simulated.
MOST_OWED_S = 30.0  # Of the fleet's time, to an account whose jobs waited while others ran.
OUTPUT_RATE = 0.2  # Weight of one reply in an account's expected output.
SMALL_PREFILL = 0.25  # Share of a prefill, below which another account's is spared its company.
LIGHT_S = 30.0  # For this long after a light account's job, no prefill is sent ahead of time,
LIGHT_BATCH_STEPS = 3  # but for those that add up to the time of this many bare steps.
UNSEEN_SLACK = 0.15  # Share added then to a prefill that will show no first token.
SLOTS_TRIED = 32  # Sequences that accounts may send to an engine before it has shown its limit.
ROOMY = 0.7  # With less of its cache in use, what waits in an engine does not wait for memory.
SLOTS_DOUBT_S = 60.0  # A learned limit is tested after this long, and then ever more rarely.

# The index. Judged.
EVENTS_LATE_S = 2.0  # How long after a reply its events may still come.
LRU_SLACK = 1.25  # Times a cache's size, for which prompts are kept while events say what goes.
UNANNOUNCED_TOKENS = 1 << 18  # And the room for those on their way, if its size is unknown.
HOST_GUESS, DISK_GUESS = 4, 8  # Times a GPU's cache: a tier of unknown size, for each replica.
TRUST_RATE = 0.1  # Weight of one reply in a tier's trust.
TRUSTED = 0.8  # Matches are discounted once replies confirm less than this share of them.
MISSES_OF_A_RESET = 3  # Complete ones, in a row.
SURPRISE, SURPRISE_TOKENS = 0.25, 256  # A hit beyond both, in share and size, was not foreseen.
TEXT_NOISE = 0.1  # Share of a prompt within which a count says nothing about a further tier.
ROUGH_TEXT = 5  # The tokens in a part of a text can be overestimated almost this many times.
RATIO_DECAY = 0.98  # Of the tokens in a byte, with each reply.
REUSE_RATE = 0.25  # Weight of one reply in the share of outputs that next turns hit.

# Load that bypasses the gateway. Judged.
GAUGES_STALE_S = 10.0
LASTING_S = 30.0  # It is no passing probe once the gauges have shown it for this long.
