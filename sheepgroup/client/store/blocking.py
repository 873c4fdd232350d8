"""The client of the Store service for blocking callers."""

import sys
from collections.abc import Iterator, Sequence
from typing import Self

from sheepgroup.client.connection import DEFAULT_TIMEOUT_S
from sheepgroup.client.runner import Blocking, blocking, streaming
from sheepgroup.client.store.client import AsyncStoreClient
from sheepgroup.rpc.credentials import Credentials
from sheepgroup.rpc.store_pb2 import ObjectInfo


class StoreClient(Blocking[AsyncStoreClient]):
    """Has the methods of `AsyncStoreClient`, which describes them. Any thread may use it."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        credentials: Credentials | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        super().__init__(AsyncStoreClient(address, credentials, timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncStoreClient.close)
    put = blocking(AsyncStoreClient.put)
    put_from = blocking(AsyncStoreClient.put_from)
    get = blocking(AsyncStoreClient.get)
    get_with_info = blocking(AsyncStoreClient.get_with_info)
    get_into = blocking(AsyncStoreClient.get_into)
    stat = blocking(AsyncStoreClient.stat)
    delete = blocking(AsyncStoreClient.delete)
    list_page = blocking(AsyncStoreClient.list_page)
    pages = streaming(AsyncStoreClient.pages)
    locate = blocking(AsyncStoreClient.locate)
    health = blocking(AsyncStoreClient.health)
    check = blocking(AsyncStoreClient.check)

    def list(self, prefix: str = "", *, after: str = "", limit: int = sys.maxsize) -> Iterator[ObjectInfo]:
        # By the page, since each trip to the event loop's thread costs as much as a dozen keys.
        return (info for page in self.pages(prefix, after=after, limit=limit) for info in page.objects)
