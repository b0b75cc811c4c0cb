"""Where a service listens, unless it is told otherwise."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 3000  # BentoML's
