"""Conversations in no dialect: writing them with a model's template, and reading what the model writes back."""
