"""What ends a whole batch. A bad line never does."""


class Unusable(Exception):
    """The files that were named cannot be used. Nothing has been sent or changed."""


class Stopped(Exception):
    """The run cannot go on. The results so far are kept."""
