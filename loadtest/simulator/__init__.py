"""A discrete-event fleet: the real scheduler, or a peer's rule, before modelled engines."""
