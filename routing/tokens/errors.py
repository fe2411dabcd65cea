"""What can go wrong with a tokenizer's files, and with a request."""


class TokenizerUnavailable(Exception):
    """The tokenizer cannot be found or loaded. The message says what to do."""


class RenderError(Exception):
    """The request cannot be turned into token ids here. The engine may still accept it."""
