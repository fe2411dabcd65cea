"""Fair shares: each account has a clock, which runs with the engine time that it is given.

The account whose clock is furthest behind goes first. This is start-time fair queueing.
"""

from prefixgate.routing import tuning
from prefixgate.routing.messages import Job


class Account:
    def __init__(self) -> None:
        self.weight = 1.0
        self.clock = 0.0  # In seconds of the whole fleet, over its weight.
        self.credit_s = 0.0  # Charged too much. It is set against later jobs: no clock goes back.
        self.output = 0.0  # Mean tokens of its replies.


class Shares:
    def __init__(self) -> None:
        self._accounts: dict[str, Account] = {}
        self._clock = 0.0  # The furthest that one had come when it was served.

    def account(self, job: Job) -> Account:
        if (account := self._accounts.get(job.account)) is None:
            account = self._accounts[job.account] = Account()
        account.weight = job.weight
        return account

    def wake(self, account: Account) -> None:
        """It has nothing waiting, and saves nothing up for the time in which it asked for less."""
        account.clock = max(account.clock, self._clock)

    def serve(self, account: Account, seconds: float) -> None:
        self._clock = max(self._clock, account.clock)
        account.clock = max(account.clock, self._clock - tuning.MOST_OWED_S)
        covered_s = min(account.credit_s, 0.99 * seconds)  # Never all, or it would keep its turn.
        account.credit_s -= covered_s
        account.clock += (seconds - covered_s) / account.weight

    def settle(self, account: Account, more_s: float, output: float) -> None:
        """A reply has shown how much more it took than was charged."""
        account.output += tuning.OUTPUT_RATE * (output - account.output)
        account.credit_s -= more_s
        if account.credit_s < 0:
            account.clock -= account.credit_s / account.weight
            account.credit_s = 0
