"""A call of a method, and the lanes that queue, batch and run calls."""
