"""The store's core and its SQLite index, under seeded faults."""
