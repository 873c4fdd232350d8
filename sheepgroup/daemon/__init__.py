"""The asyncio shell that runs the group layer against a driver, a disk and gRPC."""
