"""Clients of the Group and Admin services. Calls return protobuf messages and raise `sheepgroup.errors`."""

from sheepgroup.client.attachment import AsyncAttachment
from sheepgroup.client.blocking import Attachment, Client, Lock, Sender
from sheepgroup.client.group import AsyncClient
from sheepgroup.client.locks import AsyncLock
from sheepgroup.client.runner import Stream
from sheepgroup.client.sender import AsyncSender
from sheepgroup.errors import LockLost

__all__ = [
    "AsyncAttachment",
    "AsyncClient",
    "AsyncLock",
    "AsyncSender",
    "Attachment",
    "Client",
    "Lock",
    "LockLost",
    "Sender",
    "Stream",
]
