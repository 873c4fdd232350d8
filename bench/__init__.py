"""Benchmarks: `python -m bench --list`. Every module here may hold cases; see `harness`."""
