"""The role that decides: one scheduler, fleet and set of limits for all relays."""
