"""Whose request starts next: tenants take turns by tokens, and each goes by its own priorities.

This is start-time fair queueing. A tenant is charged for a prompt when it starts and for an output
when it ends, and the tenant that has been charged least goes next. One that has been idle comes
back level with the latest to be served, so it has no savings to spend and no flood to wait behind.
"""

from collections import OrderedDict, defaultdict

from stoker.core.request import Sender
from stoker.scheduler.sequence import Sequence

_Lanes = dict[int, OrderedDict[Sequence, None]]  # By priority.


class Turns:
    """Holds waiting sequences that have a sender and have never run."""

    def __init__(self) -> None:
        self.lanes: dict[str, _Lanes] = {}  # By tenant. None of them is empty.
        self._charges: dict[str, float] = defaultdict(float)
        self._level = 0.0

    def __contains__(self, sequence: Sequence) -> bool:
        sender = sequence.request.sender
        if sender is None:
            return False
        return sequence in self.lanes.get(sender.tenant, {}).get(sender.priority, ())

    def add(self, sequence: Sequence, *, is_first: bool = False) -> None:
        sender = _sender_of(sequence)
        if sender.tenant not in self.lanes:
            self._charges[sender.tenant] = max(self._charges[sender.tenant], self._level)
        lane = self.lanes.setdefault(sender.tenant, {}).setdefault(sender.priority, OrderedDict())
        lane[sequence] = None
        lane.move_to_end(sequence, last=not is_first)

    def discard(self, sequence: Sequence) -> bool:
        """Whether it was here."""
        if sequence not in self:
            return False
        sender = _sender_of(sequence)
        lanes = self.lanes[sender.tenant]
        del lanes[sender.priority][sequence]
        if not lanes[sender.priority]:
            del lanes[sender.priority]
        if not lanes:
            del self.lanes[sender.tenant]
        return True

    def next(self) -> Sequence:
        lanes = self.lanes[min(self.lanes, key=self._charges.__getitem__)]
        return next(iter(lanes[min(lanes)]))

    def start(self, sequence: Sequence) -> None:
        if self.discard(sequence):
            self._level = max(self._level, self._charges[_sender_of(sequence).tenant])
            self.charge(sequence, sequence.length)

    def charge(self, sequence: Sequence, num_tokens: int) -> None:
        sender = _sender_of(sequence)
        self._charges[sender.tenant] += num_tokens / sender.weight


def may_overtake(sequence: Sequence, head: Sequence) -> bool:
    """A head that was brought forward is not passed by those that it was put ahead of."""
    own, other = sequence.request.sender, head.request.sender
    if own is None or other is None:
        return True
    is_outranked = own.tenant == other.tenant and own.priority > other.priority
    return sequence.arrival > head.arrival and not is_outranked


def _sender_of(sequence: Sequence) -> Sender:
    assert sequence.request.sender is not None
    return sequence.request.sender
