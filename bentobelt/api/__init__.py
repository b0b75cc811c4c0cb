"""The OpenAI routes, as an ASGI app that a service mounts."""
