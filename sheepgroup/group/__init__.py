"""The group layer: join checks, epochs, the gather rule and locks, as logic without I/O."""
