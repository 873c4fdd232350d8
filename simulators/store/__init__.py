"""The store's core and its SQLite shelf, under seeded faults."""
