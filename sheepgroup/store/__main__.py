import os

# gRPC's own log would repeat, in its words, each failure that we explain in ours.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from sheepgroup.store.main import main

# All that matters is on disk, and a thread that a failed disk holds must not keep the process alive.
os._exit(main())
