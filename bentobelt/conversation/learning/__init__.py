"""Finding out how a model writes its turn, by having its chat template write samples."""
