"""Runnables, their replicas and threads, and the service layer. It knows nothing of language models."""
