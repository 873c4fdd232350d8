"""Clients of the Store service."""

from sheepgroup.client.store.blocking import StoreClient
from sheepgroup.client.store.client import ABSENT, AsyncStoreClient, Conflict
from sheepgroup.client.store.streams import FileChanged

__all__ = ["ABSENT", "AsyncStoreClient", "Conflict", "FileChanged", "StoreClient"]
