"""Runnables over HTTP: the BentoML service, its gate, routes, lifecycle, metrics and live page. No models."""
