"""What every request passes through: keys, limits, errors, and its line in the log."""
