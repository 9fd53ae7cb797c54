"""How many requests may be in flight: halved when the endpoint objects, and won back one by one."""

import asyncio
from collections import deque
from math import inf


class Throttle:
    def __init__(self) -> None:
        self.limit = inf
        self._active = 0
        self._era = 0  # goes up with each cut, so that one burst of refusals cuts once
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def acquire(self) -> int:
        """Wait for a place, and give the ticket that `slow_down` asks for."""
        if self._active + 1 <= self.limit:
            self._active += 1
            return self._era
        place = asyncio.get_running_loop().create_future()
        self._waiting.append(place)
        try:
            await place
        except asyncio.CancelledError:
            if not place.cancelled():
                self.release()
            raise
        return self._era

    def release(self) -> None:
        self._active -= 1
        while self._waiting and self._active + 1 <= self.limit:
            if not (place := self._waiting.popleft()).done():
                self._active += 1
                place.set_result(None)

    def slow_down(self, ticket: int) -> None:
        if ticket == self._era:
            self._era += 1
            self.limit = max(1.0, min(self.limit, self._active) / 2)

    def speed_up(self) -> None:
        self.limit += max(1 / self.limit, 0.1)
