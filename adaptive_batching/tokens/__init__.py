"""The token scheduler: which sequences run in each step, and which KV blocks they hold."""
