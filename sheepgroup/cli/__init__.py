"""The `sheepgroup` command, one module a noun."""
