"""Running transformers' own modules: the fallback for a model with no family, and the oracle of those with one."""
