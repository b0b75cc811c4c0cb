"""Guessing a sequence's next tokens, so that one step can check several. No guess changes what is generated."""
