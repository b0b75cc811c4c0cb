"""Metrics, spans and usage."""
