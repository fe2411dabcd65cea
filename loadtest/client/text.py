"""Made-up prompts of a known length."""

from hashlib import shake_128

# Each is one token, after a space, in the simulated engine's tokenizer and in the common ones.
_TEXT = (
    "the of to be in on and it you is for that with no as was we are or do this at have not from "
    "by they so but all can some up one will out if has use how what when more them its who time "
    "like then go new had any know now make may just our help two over work way see many good well "
    "long need here want day own read next take last find give down move call why life look high "
    "show say come set keep end word far turn name line hand old few open ask case fact try form "
    "home let best run add big man act week"
)
_WORDS = [f" {word}" for word in _TEXT.split()]
_WORD_OF_BYTE = [_WORDS[byte % len(_WORDS)] for byte in range(256)]


def words(seed: object, tokens: int) -> str:
    """The same for the same seed, and a shorter text is a prefix of a longer one."""
    return "".join(map(_WORD_OF_BYTE.__getitem__, shake_128(str(seed).encode()).digest(tokens)))
