"""Which blocks a layer with a sliding window needs. A window of 0 is one that sees every position."""

from collections.abc import Iterable


def first_block(position: int, window: int, block_size: int) -> int:
    """Of those that the token at this position sees."""
    return max(0, position + 1 - window) // block_size if window else 0


def most_blocks(window: int, chunk: int, block_size: int) -> int:
    """That a chunk of tokens sees, wherever it starts."""
    return (window + chunk - 2) // block_size + 2 if window else 2**40


def most_pages(tokens: int, windows: Iterable[int], chunk: int, block_size: int) -> int:
    """That a sequence holds at once on its way to this length, with a block table for each of the `windows`."""
    blocks = (tokens + block_size - 1) // block_size
    return sum(min(blocks, most_blocks(window, chunk, block_size)) for window in windows)
