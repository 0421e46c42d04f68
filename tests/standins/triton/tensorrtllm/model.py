"""A stand-in for the `tensorrtllm` backend in leader mode, loaded by a real Triton under a real mpirun.

It reads upstream's parameters and tensors, fails where upstream does, and computes with the stand-in for TensorRT-LLM.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

sys.path += os.environ["PIPELINE_PYTHONPATH"].split(os.pathsep)

SAMPLING = {
    "beam_width": "beam_width",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "temperature": "temperature",
    "seed": "seed",
    "repetition_penalty": "repetition_penalty",
    # In 1.2, getSamplingConfigFromTensors passes these one place too early: upstream's pull request 13633.
    "len_penalty": "prompt_ignore_length",
    "early_stopping": "length_penalty",
}


class TritonPythonModel:
    def initialize(self, arguments):
        from tensorrt_llm import mpi_comm, rules
        from tensorrt_llm.model import Model

        given = {
            key: value["string_value"] for key, value in json.loads(arguments["model_config"])["parameters"].items()
        }
        # Read outside any `try`, in inflight_batcher_llm/src/model_instance_state.cc of tensorrtllm_backend 0.19.
        for name in ("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend"):
            if name not in given:
                raise RuntimeError(f"Cannot find parameter with name: {name}")
        rules.check_capped(cap := int(given.get("max_tokens_in_paged_kv_cache", 0)))
        rules.check_no_reuse(given.get("enable_kv_cache_reuse", "true") == "true")
        windows = [int(window) for window in given.get("max_attention_window_size", "").split(",") if window]
        engine, self.world = Path(given["gpt_model_path"]), mpi_comm()
        config = json.loads((engine / "config.json").read_text())
        if self.world.size != config["pretrained_config"]["mapping"]["world_size"]:
            raise RuntimeError("Assertion failed: mpiSize == tp * pp")
        self.beams = int(given.get("max_beam_width", 1))
        assert self.beams <= config["build_config"]["max_beam_width"]
        self.longest = rules.longest_sequence(config["build_config"]["max_seq_len"], self.beams, windows, cap)
        assert given["gpt_model_type"] == "inflight_fused_batching"
        self.with_input = given.get("exclude_input_in_output") != "true"
        self.config, self.stopped, self.lock = config["pretrained_config"], set(), threading.Lock()
        self.model = Model(self.config, dict(np.load(engine / f"rank{self.world.rank}.engine")), windows, self.world)
        while self.world.rank:  # a follower never finishes loading, and so never listens
            while not self.world.iprobe(source=0, tag=2):
                time.sleep(0.001)
            if (ids := self.world.recv(source=0, tag=2)) is None:
                os.kill(os.getppid(), signal.SIGKILL)
                os._exit(0)
            self.model(ids)

    def __call__(self, ids):
        with self.lock:
            for rank in range(1, self.world.size):
                self.world.send(ids, dest=rank, tag=2)
            return ids and self.model(ids)

    def finalize(self):
        self(None)

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy()[0].tolist() for tensor in request.inputs()}
            sender, name = request.get_response_sender(), request.request_id()
            if inputs.get("stop"):
                self.stopped.add(name)
                print("stand-in: stopped a request", flush=True)
                sender.send(triton.InferenceResponse([]), triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            else:
                threading.Thread(target=self.generate, args=(name, inputs, sender)).start()

    def generate(self, name, inputs, sender):
        from tensorrt_llm.decoding import Request, Sampling

        sampling = Sampling(**{ours: inputs[theirs] for theirs, ours in SAMPLING.items() if theirs in inputs})
        sampling.prompt_ignore_length = int(sampling.prompt_ignore_length)
        if sampling.beam_width > self.beams or inputs["input_lengths"] >= self.longest:
            error = triton.TritonError("The beam width or the prompt's length is larger than the configured maximum")
            sender.send(triton.InferenceResponse(error=error), triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            return
        tokens, ends = inputs.get("stop_words_list", ([], []))
        words = [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False) if end > 0]
        prompt, sent = inputs["input_ids"][: inputs["input_lengths"]], 0
        most = min(inputs["request_output_len"], self.longest - len(prompt))
        for beams in Request(self, prompt, most, inputs.get("end_id", -1), words, sampling):
            if inputs.get("streaming"):
                sender.send(_response([beams[0][sent:]]))
                sent = len(beams[0])
            if name in self.stopped:
                break
        if not inputs.get("streaming"):
            sender.send(_response([prompt * self.with_input + beam for beam in beams]))
        sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _response(beams):
    padded = [beam + [-1] * (max(map(len, beams)) - len(beam)) for beam in beams]
    outputs = {"output_ids": [padded], "sequence_length": [list(map(len, beams))]}
    return triton.InferenceResponse([triton.Tensor(name, np.array(rows, np.int32)) for name, rows in outputs.items()])
