"""Pages that something other than a sequence holds: while they go to, or come from, another server.

Those that come in join the prefix index, so their request then runs as any other with a hit.
"""

from dataclasses import dataclass

from stoker.core.request import Request
from stoker.core.transfer import TransferError
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.slots import SlotTable


@dataclass(slots=True)
class Loan:
    sequence: Sequence
    pages: list[int]
    num_indexed: int  # The rest are blank, and wait to be filled.


class Loans:
    def __init__(self, table: SlotTable) -> None:
        self._table = table

    def lend(self, request: Request) -> tuple[Loan, bytes]:
        """Holds a prompt's indexed pages. Also returns the key of the last."""
        sequence, index = _sequence_of(request), self._table.index
        pages = index.match(sequence)
        self._table.pool.share(pages)
        key = index.wanted_key(sequence, len(pages) - 1) if pages else None
        return Loan(sequence, pages, len(pages)), key or b""

    def reserve(self, request: Request, num_pages: int, last_key: bytes) -> Loan | None:
        """Holds a prompt's first pages, indexed or not. None while there is no room for them."""
        sequence, table = _sequence_of(request), self._table
        if table.index.wanted_key(sequence, num_pages - 1) != last_key:
            raise TransferError("the offer is for another prompt, tenant, adapter or page size")
        cached = table.index.match(sequence)[:num_pages]
        # Each running sequence may be about to need a page.
        if num_pages - table.pool.count_in_use(cached) + len(table.sequences) > table.pool.num_free:
            return None
        table.pool.share(cached)
        if (blank := table.pool.allocate_for_loan(num_pages - len(cached))) is None:
            table.pool.release(cached)
            return None
        return Loan(sequence, cached + blank, len(cached))

    def end(self, loan: Loan, *, is_filled: bool = False) -> None:
        size = self._table.page_size
        if is_filled:
            ends = loan.num_indexed * size, len(loan.pages) * size
            self._table.index.add(loan.sequence, loan.pages, *ends)
        self._table.pool.release(loan.pages)


def _sequence_of(request: Request) -> Sequence:
    length = len(request.prompt_ids) + len(request.output_ids)
    sequence = Sequence(request, 0, length, length, 0)
    sequence.load_tokens()
    return sequence
