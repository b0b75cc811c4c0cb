"""Grammars that hold a turn to its syntax, and calls to their schemas."""
