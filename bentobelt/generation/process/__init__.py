"""An engine in a process of its own: `host.py` runs there, and `remote.py` stands in for it here."""
