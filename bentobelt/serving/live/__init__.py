"""The live page, whose files lie here."""
