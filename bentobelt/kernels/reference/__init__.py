"""Plain PyTorch, for any device. It fuses nothing, so it is the oracle of the other backends, and a GPU's fallback."""
