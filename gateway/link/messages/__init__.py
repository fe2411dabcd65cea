"""All that a relay and the core say to each other, with a module for each subject.

No prompt text or list of ids is among it, unless an operator asks to see a request, and times are
durations, since the two may not share a clock.
"""

# ruff: noqa: F403, F405
from prefixgate.gateway.link.messages.asking import *
from prefixgate.gateway.link.messages.base import *
from prefixgate.gateway.link.messages.joining import *
from prefixgate.gateway.link.messages.reports import *
from prefixgate.gateway.link.messages.table import *
from prefixgate.gateway.link.messages.tickets import *

Message = Joining | News | OfTicket | Ended | Ask | Answer
