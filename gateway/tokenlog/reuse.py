"""How large a cache must be to still hold a prompt: the distinct tokens used since it last was."""

from bisect import bisect_right

_MAX_GROUPS = 4096
_ERROR = 0.02  # Of a distance, at most, once there are more prompts than groups.


class ReuseDistances:
    """Counts each token under the last prompt that used it. Old prompts are counted in groups."""

    def __init__(self) -> None:
        self._firsts: list[int] = []  # The turn of each group's first prompt.
        self._tokens: list[int] = []
        self._turn = 0

    def since(self, turn: int) -> int:
        return sum(self._tokens[bisect_right(self._firsts, turn) :])

    def use_again(self, turn: int, tokens: int) -> None:
        """These tokens, last used in that turn, are part of the next prompt."""
        self._tokens[bisect_right(self._firsts, turn) - 1] -= tokens

    def add(self, tokens: int) -> int:
        """Returns this prompt's turn."""
        if len(self._tokens) >= _MAX_GROUPS:
            self._merge()
        self._turn += 1
        self._firsts.append(self._turn)
        self._tokens.append(tokens)
        return self._turn

    def _merge(self) -> None:
        firsts: list[int] = []
        groups: list[int] = []
        newer = 0  # Tokens in the groups before the one that is growing.
        for first, tokens in zip(reversed(self._firsts), reversed(self._tokens), strict=True):
            if groups and (not tokens or groups[-1] + tokens <= newer * _ERROR):
                firsts[-1], groups[-1] = first, groups[-1] + tokens
            else:
                newer += groups[-1] if groups else 0
                firsts.append(first)
                groups.append(tokens)
        self._firsts, self._tokens = firsts[::-1], groups[::-1]
