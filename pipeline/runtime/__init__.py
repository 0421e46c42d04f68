"""What runs inside a rank: the scheduler, the KV cache's bookkeeping, sampling, speculation and collectives."""
