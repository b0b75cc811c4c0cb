"""Products of quantized weights and 8-bit inputs. A tile is compiled for each layout that a model has."""
