"""Cluster membership and epochs for distributed storage."""

__version__ = "0.2.0.dev0"
