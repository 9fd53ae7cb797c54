"""A limit on the tokens that a policy may spend."""

import asyncio

from envyard.core.errors import UsageError
from envyard.core.plain import dumps
from envyard.core.types import Reply
from envyard.policies.base import Policy, Request


class OutOfBudget(UsageError):
    pass


class Budgeted(Policy):
    """Starts a request only if those in flight, at the mean cost so far, leave some of the budget."""

    def __init__(self, policy: Policy, budget: int) -> None:
        super().__init__()
        self._policy, self._budget = policy, budget
        self.one_at_a_time = policy.one_at_a_time
        self._spent = self._replies = self._in_flight = 0
        self._change = asyncio.Event()

    def _may_start(self) -> bool:
        if self._spent >= self._budget:
            raise OutOfBudget(f"The token budget of {self._budget:,} is spent ({self._spent:,} used).")
        if not self._replies:
            return not self._in_flight
        return self._spent * (1 + self._in_flight / self._replies) < self._budget

    async def act(self, request: Request) -> Reply:
        while not self._may_start():
            self._change.clear()
            await self._change.wait()
        self._in_flight += 1
        try:
            reply = await self._policy.act(request)
            cost = reply.usage.input_tokens + reply.usage.output_tokens
            if not cost:
                self.say_once(
                    "The model reports no token counts, so the budget takes four characters for a token."
                )
            self._spent += cost or len(dumps([*request.messages, reply.message])) // 4
            self._replies += 1
            return reply
        finally:
            self._in_flight -= 1
            self._change.set()
