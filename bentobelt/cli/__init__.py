"""The `bentobelt` command, also at `bentoml belt`."""
