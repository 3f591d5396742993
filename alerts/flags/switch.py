"""What every flag switch offers.

Each call makes one attempt, may be repeated, and fails with DeliveryFailed, whose text is fit for a page.
"""

from typing import NamedTuple, Protocol

from alerts.outbox import DeliveryFailed
from monitor.flags import FlagState, Split


class Change(NamedTuple):
    id: str  # the same in every attempt
    reason: str  # a sentence, for the service's own audit trail


class Finding(NamedTuple):
    """One line of `check --live`."""

    is_proven: bool
    text: str


class WrongShape(DeliveryFailed):
    """The flag is missing, or is not built as the plan says. Only a person can mend that."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, is_final=True)


class Switch(Protocol):
    read_gap: float  # seconds to leave between routine reads, over all the flags of its service

    async def read(self) -> FlagState | None:
        """None if this switch cannot be read. A flag that is off may have any shape, if off means the control."""

    async def set_split(self, split: Split, change: Change) -> None:
        """Leaves a flag that is off, off."""

    async def switch_off(self, change: Change) -> None:
        """One request, which needs no read and waits for no other."""

    async def switch_on(self, change: Change) -> None: ...

    async def probe(self) -> list[Finding]:
        """Try the flag's shape and the permissions without changing what users get. Raises if either is wrong."""
