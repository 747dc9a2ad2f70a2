"""Shares a number of bytes among requests, so that large ones never lock out small ones."""

import asyncio


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        # In the order of arrival.
        self._waiting: dict[Reservation, tuple[int, asyncio.Event]] = {}


class Reservation:
    """It is granted only if as much again stays free, or else an eighth of the budget.

    None counts for more than half of the budget, so one of any size is granted in the end.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int) -> bool:
        """False if there is no room, and then it stays as it is."""
        budget = self._budget
        size = min(size, budget.total // 2)
        growth = size - self.size
        if growth > 0 and budget.used + growth + min(size, budget.total // 8) > budget.total:
            return False
        budget.used, self.size = budget.used + growth, size
        if growth < 0:
            for waiter, (wanted, granted) in budget._waiting.items():
                if not granted.is_set() and waiter.resize(wanted):
                    granted.set()
        return True

    async def wait_for(self, size: int) -> None:
        """Release it first: two that wait while each holds a part could wait for ever."""
        if not self.resize(size):
            self._budget._waiting[self] = size, (granted := asyncio.Event())
            try:
                await granted.wait()
            finally:
                self._budget._waiting.pop(self, None)

    def release(self) -> None:
        self._budget._waiting.pop(self, None)
        self.resize(0)
