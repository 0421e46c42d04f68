"""`ModelRunnerCpp` in leader mode, over real MPI."""

import json
import threading
import time
import weakref
from pathlib import Path

import numpy as np

from tensorrt_llm import __version__, mpi_comm, rules
from tensorrt_llm.bindings.executor import Executor
from tensorrt_llm.model import Model


class _Leader(Model):
    def __call__(self, ids):
        self.order(ids)
        return super().__call__(ids)

    def order(self, ids):
        for rank in range(1, self.world.size):
            self.world.send(ids, dest=rank, tag=2)


def _serve(model):
    while True:
        while not model.world.iprobe(source=0, tag=2):
            time.sleep(0.001)
        if (ids := model.world.recv(source=0, tag=2)) is None:
            return
        model(ids)


class ModelRunnerCpp:
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        rank=0,
        max_batch_size=None,
        max_input_len=None,
        max_output_len=None,
        max_beam_width=None,
        max_attention_window_size=None,
        kv_cache_free_gpu_memory_fraction=None,
        max_tokens_in_paged_kv_cache=None,
        gather_generation_logits=False,
    ):
        config, world = json.loads((Path(engine_dir) / "config.json").read_text()), mpi_comm()
        model, build = config["pretrained_config"], config["build_config"]
        if world.size != model["mapping"]["world_size"]:
            raise RuntimeError("[TensorRT-LLM][ERROR] Assertion failed: mpiSize == tp * pp")
        assert rank == world.rank
        self = cls()
        self.max_batch_size = max_batch_size or build["max_batch_size"]
        assert self.max_batch_size <= build["max_batch_size"]
        self.max_input_len = max_input_len or build["max_input_len"]
        self.max_seq_len = self.max_input_len + max_output_len if max_output_len else build["max_seq_len"]
        assert self.max_seq_len <= build["max_seq_len"]
        self.max_beam_width = max_beam_width or build["max_beam_width"]
        assert self.max_beam_width <= build["max_beam_width"]
        if config["version"] != __version__:
            raise RuntimeError("Failed to deserialize cuda engine.")
        if build["kv_cache_type"] != "PAGED" or not build["plugin_config"]["remove_input_padding"]:
            raise RuntimeError("The executor requires packed input and a paged KV cache.")
        windows, width = max_attention_window_size, self.max_beam_width
        longest = rules.longest_sequence(build["max_seq_len"], width, windows, max_tokens_in_paged_kv_cache)

        tensors = dict(np.load(Path(engine_dir) / f"rank{rank}.engine"))
        self._model = (Model if rank else _Leader)(model, tensors, windows, world)
        logits = gather_generation_logits or build["gather_generation_logits"]
        self.session = Executor(self._model, build, longest, self.max_batch_size, width, logits)
        if rank:
            (thread := threading.Thread(target=_serve, args=(self._model,))).start()
            weakref.finalize(self, thread.join)
        else:
            weakref.finalize(self, self._model.order, None)
        return self

    def generate(self, batch_input_ids, *, end_id=None, num_beams=1):
        """Only as far as its checks, for engines that are run by hand."""
        for what, asked, limit in (
            ("Input batch size", len(batch_input_ids), self.max_batch_size),
            ("Num beams", num_beams, self.max_beam_width),
        ):
            if asked > limit:
                raise RuntimeError(f"{what} ({asked}) exceeds the engine or specified limit ({limit})")
