"""The KV cache's pages: who holds them, and what a page that nobody holds still contains."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

NO_PAGE = 0  # never handed out, so that a table of zeros is empty


class BlockPool:
    def __init__(self, pages: int) -> None:
        self.holders = [0] * pages
        self._blank = list(range(pages - 1, NO_PAGE, -1))  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, key: Hashable) -> int:
        return self._page_of.get(key, NO_PAGE)

    def publish(self, key: Hashable, page: int) -> None:
        """Offer a full page to later requests. If another page has the same content, that one stays on offer."""
        if page != NO_PAGE and key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def share(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self.holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Iterable[int]) -> None:
        """Pages are evicted in the order that they are released."""
        for page in filter(None, pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
