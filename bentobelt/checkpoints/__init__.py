"""Finding and reading the files of a model, in a folder or on the hub."""
