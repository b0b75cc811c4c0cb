"""Language models as a Runnable: what may be asked of one, how that reaches the engine, and offline use."""
