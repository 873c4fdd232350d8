"""`rpc.batches.BatchQueue`, under the name by which store/service.py imports it."""

from sheepgroup.rpc.batches import BatchQueue as Batches

__all__ = ["Batches"]
