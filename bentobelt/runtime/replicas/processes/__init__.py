"""Replicas in worker processes. `host.py` runs in each, and the queues and the batcher stay in the server's."""
