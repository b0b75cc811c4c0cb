"""Loading a language model onto the fastest path that gives transformers' own answers."""
