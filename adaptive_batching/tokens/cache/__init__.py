"""The accounts of the KV cache. It holds no keys or values, only which blocks are whose."""
