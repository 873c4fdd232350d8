"""Cluster membership and epochs for distributed storage."""

__version__ = "0.1.1"
