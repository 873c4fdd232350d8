"""What a shard's primary does, with no sockets, clocks, disks or chance: requests in, requests out."""
