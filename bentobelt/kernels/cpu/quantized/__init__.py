"""Products of narrow weights and 8-bit inputs. A tile is compiled for each layout that a model has."""
