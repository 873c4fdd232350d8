"""`sheepgroup doctor`: `examine` gathers observations, and `judge` turns them into findings."""
