from tests.trtllm import family as family  # vLLM's CPU kernels need those heads of 32 too
from tests.trtllm import llama as llama
