"""The drivers that come with Sheepgroup: local, zookeeper and knet."""
