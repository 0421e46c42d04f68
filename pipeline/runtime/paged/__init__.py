"""A KV cache that is a pool of blocks, which sequences take as they grow and can share."""
