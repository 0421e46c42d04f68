# float32 on a CPU. On a GPU, bfloat16 if the model is published in it, else float16.
compute: auto
weights: auto
group_size: auto
method: search
kv_cache: auto
