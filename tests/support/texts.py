"""Seeded prose for prompts."""

import random

_TEXT = "the river stone light morning field bird road house water green small old wind"


def prose(seed, words):
    """With the embedded tokenizer, a word is about one token."""
    return f"{seed} " + " ".join(random.Random(seed).choices(_TEXT.split(), k=words))
