"""GGUF files, read as if they were the folder that they were converted from.

Inside this package, a file that cannot be served raises ValueError with the reason, and `files.py` adds its name.
"""
