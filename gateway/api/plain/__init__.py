"""A short way for plain HTTP/1.1 requests, which nearly all are.

aiohttp's server is a quarter of a small request's cost. This one knows only a GET or POST to one
of our routes whose body has a stated length. At the first request of any other kind, a malformed
one included, it gives the connection to aiohttp, so it has no verdicts of its own.
"""
