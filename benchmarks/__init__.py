"""Measurements, each a module to run from the repository's root. docs/performance.md has the results."""
