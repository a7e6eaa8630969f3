"""Screenshots from the store, by digest."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable

from surfrl.models.processor import Processor
from surfrl.models.tokens import Picture
from surfrl.store.client import Store

_CACHE_BYTES = 256 * 2**20
_FETCHES_AT_ONCE = 32


class Pictures:
    """Keeps the latest ones, since groups and histories show the same screenshot many times."""

    def __init__(self, store: Store, processor: Processor) -> None:
        self._store, self._processor = store, processor
        self._recent: OrderedDict[str, Picture] = OrderedDict()
        self._bytes = 0
        self._fetching = asyncio.Semaphore(_FETCHES_AT_ONCE)

    async def get(self, run: str, digests: Iterable[str]) -> dict[str, Picture]:
        found = await asyncio.gather(*(self._one(run, digest) for digest in set(digests)))
        return {picture.digest: picture for picture in found}

    async def _one(self, run: str, digest: str) -> Picture:
        if digest not in self._recent:
            async with self._fetching:
                data = await self._store.get_blob(run, digest)
            if digest not in self._recent:
                self._recent[digest] = self._processor.picture(digest, data)
                self._bytes += len(data)
        self._recent.move_to_end(digest)
        picture = self._recent[digest]
        while self._bytes > _CACHE_BYTES:
            self._bytes -= len(self._recent.popitem(last=False)[1].data)
        return picture
