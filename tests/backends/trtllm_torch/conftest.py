from tests.trtllm import family as family
from tests.trtllm import llama as llama
from tests.trtllm import toolchain as toolchain
