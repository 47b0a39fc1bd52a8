"""The banker's algorithm, which lets `guaranteed_no_evict` run more than the sum of maxima allows.

A state is safe when the sequences could all reach their maximum one after another, each using the
pages that those before it gave back. From a safe state nobody need ever be evicted. Shared pages
are counted once for each holder, which errs on the safe side.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.scheduler.forecast import Counts


def is_safe(num_pages: int, num_held: Counts, max_pages: Counts) -> bool:
    _, slack = _finishing_order(num_pages, num_held, max_pages)
    return bool((slack >= 0).all())


def safe_growers(
    num_pages: int, num_held: Counts, max_pages: Counts, wants_page: NDArray[np.bool_]
) -> Counts:
    """Indexes of those that can each take a page and keep a safe state safe.

    So can any leading part of the result. The sequence nearest its maximum is never refused.
    """
    order, slack = _finishing_order(num_pages, num_held, max_pages)
    wants_page = wants_page[order]
    num_taken = wants_page.cumsum()
    # A page that one sequence takes comes out of the slack of all that finish before it.
    allowed = num_taken <= np.minimum.accumulate(slack + num_taken)
    return order[wants_page & allowed]


def _finishing_order(num_pages: int, num_held: Counts, max_pages: Counts) -> tuple[Counts, Counts]:
    """The best order to finish in, and the pages to spare as each in turn reaches its maximum."""
    order = np.argsort(max_pages - num_held, kind="stable")
    held_by_later = num_held.sum() - num_held[order].cumsum()
    return order, num_pages - held_by_later - max_pages[order]
