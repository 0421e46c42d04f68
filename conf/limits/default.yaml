# What the engine holds. A number is a promise: work beyond it is refused. `auto` follows the work.
max_batch_size: auto
max_input_len: auto
max_seq_len: auto
max_beam_width: auto
kv_cache_tokens: auto  # the pool of a paged KV cache. It is no part of the engine
