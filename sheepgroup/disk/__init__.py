"""What a node keeps on disk: its identity and its epoch log."""
