"""Changes to a document that keep it well formed. Flipped bytes seldom get past a parser."""

import copy

ODD = [
    *(None, True, False, 0, 1, -1, 2**31, 2**64 - 1, 0.5, float("nan"), float("-inf")),
    *("", "a", "\n", "]", "abort", "error", "http://a.example/", "\ud83e"),
    *([], [[]], [0], ["a"], [None], [{}], {}, {"a": 1}),
]


def places(value):
    """Each (container, key) in a document."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(document, donor, rng):
    """With one value removed, replaced or added. `donor` lends keys and values."""
    holder = [copy.deepcopy(document)]
    container, key = rng.choice(list(places(holder)))
    lender, lent = rng.choice(list(places([donor])))
    value = copy.deepcopy(rng.choice([rng.choice(ODD), lender[lent]]))
    change = rng.randrange(4)
    if change == 0 and container is not holder:
        del container[key]
    elif change == 1 and isinstance(container, dict):
        container[str(lent)] = value
    elif change == 1:
        container.insert(key, value)
    else:
        container[key] = value
    return holder[0]
