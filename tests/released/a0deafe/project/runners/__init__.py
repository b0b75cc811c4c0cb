"""This Bento's Runnables, to copy and change.

They import torch and transformers inside their methods. `bentoml serve` loads this package in its supervising
process as well, which would otherwise pay for those imports in time and memory.
"""
