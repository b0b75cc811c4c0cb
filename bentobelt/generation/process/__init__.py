"""An engine in a worker process: `host.py` is the Runnable there, and `remote.py` stands in for the engine here."""
