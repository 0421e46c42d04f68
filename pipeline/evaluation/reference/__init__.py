"""Gets the outputs of the reference, which is transformers. It runs in a process of its own, and they are cached."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from pipeline.models.folder import Folder
from pipeline.models.published import open_source
from pipeline.models.weights import weight_files
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Dtype, Frozen
from pipeline.spec.evaluation import ParityPlan
from pipeline.spec.plan import Plan
from pipeline.spec.work import ScoreRequest
from pipeline.store.cache import CacheEntry
from pipeline.store.digests import digest_of
from pipeline.store.locks import hold_leases
from pipeline.system.gpus import device_order_env
from pipeline.system.processes import SubprocessCall
from pipeline.text import MIB

HIDDEN_STATE_BYTES = 512 * MIB  # the limit on the hidden states kept between layers that load one at a time

_OUTPUT_FILE = "output.npy"  # the name of the output's file in a cache entry
_ENTRY_POINT = "pipeline.evaluation.reference.forward:run_reference"
# TF32 has only float16's precision. torch leaves it off, but NVIDIA's containers turn it on through the environment.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}


class ScoringWindow(NamedTuple):
    """Tokens [begin, end) take one forward pass, and those from `first` on are scored."""

    begin: int
    first: int
    end: int


class ReferenceQuery(Frozen, frozen=True):
    """Asks for the logits of the scored tokens, or else for each window's total log probability."""

    token_ids: bytes  # the bytes of an int32 array, since a text may have millions of tokens
    windows: list[ScoringWindow]
    keep_logits: bool
    rounded: bool = False  # whether the reference's weights are quantized as the engine's should be

    @staticmethod
    def of_sample(requests: Sequence[ScoreRequest]) -> "ReferenceQuery":
        """Returns the query for the logits that the requests give. Each request's tokens extend the previous one's."""
        # No logit depends on the last token, so it is zeroed to keep it out of the cache key.
        token_ids = np.array([*requests[-1].token_ids[:-1], 0], np.int32)
        windows = [ScoringWindow(0, request.start, len(request.token_ids)) for request in requests]
        return ReferenceQuery(token_ids.tobytes(), windows, keep_logits=True)


class ReferenceRequest(Frozen, frozen=True):
    """What the reference's process is given: the model to load, how to load it, and the queries to answer."""

    folder: str
    weight_files: list[str]
    adapter: str | None  # the adapter's folder
    variant: str
    dtype: Dtype
    queries: dict[str, ReferenceQuery]  # each query, by the path of the file that its output goes to
    engine: EngineSpec | None = None  # the engine whose quantization a rounded query copies
    num_layers: int = 0  # set only if the layers are to be loaded one at a time
    max_batch_tokens: int = 0  # the most tokens whose hidden states are then kept between two layers
    device: str = "cpu"  # torch's name for the device, such as "cuda:0"
    model_class: str | None = None  # transformers' class, for a model that is not loaded as one of our families
    transformers_unpacks: bool = False  # the weights are quantized in a way that only transformers itself reads


@contextmanager
def reference_outputs(
    plan: Plan, queries: Sequence[ReferenceQuery], scratch: Path, log: Path, report_status: Callable[[str], None]
) -> Iterator[list[Path]]:
    """Yields a list with a .npy file for each query. The files are valid during the block.

    Outputs that are not cached are computed in the reference's process, and then added to the cache.
    """
    parity = plan.evaluation.parity
    assert parity, "only the agreement check's plan says whether and how the reference can run"
    folder, adapter = open_source(plan.source, plan.engine.checkpoint)
    entries = _cache_entries(plan, parity, folder, queries)

    with hold_leases(entry.path for entry in entries):
        outputs = {entry.key: entry.path / _OUTPUT_FILE for entry in entries}
        uncached = {}  # by cache key, since two queries may be the same
        for entry, query in zip(entries, queries, strict=True):
            if entry.find_damage():
                uncached[entry.key] = (entry, query)
                outputs[entry.key] = scratch / f"{entry.key}.npy"

        if uncached:
            report_status(f"running transformers in {parity.reference_dtype}{describe_placement(parity)}")
            queries_by_file = {str(outputs[key]): query for key, (_, query) in uncached.items()}
            adapter_dir = str(adapter.folder.path) if adapter else None
            request = _make_request(plan.engine, parity, folder, adapter_dir, queries_by_file)
            with SubprocessCall(_ENTRY_POINT, request, "The reference", log, _ENVIRONMENT | device_order_env()) as call:
                call.recv()

        for key, (entry, _) in uncached.items():
            try:
                entry.build_if_missing(partial(_copy_into_entry, outputs[key]), plan.source, report_status)
            except OSError as error:  # a read-only cache, or another user's entry
                report_status(f"not caching the reference's output: {error.strerror}")
        yield [outputs[entry.key] for entry in entries]


def describe_placement(parity: ParityPlan) -> str:
    """Returns words such as " on GPU 0, a layer at a time", or an empty string for the whole model on the CPU."""
    text = ""
    if parity.reference_gpu is not None:
        text += f" on GPU {parity.reference_gpu}"
    if parity.reference_by_layer:
        text += ", a layer at a time"
    return text


def _cache_entries(
    plan: Plan, parity: ParityPlan, folder: Folder, queries: Sequence[ReferenceQuery]
) -> list[CacheEntry]:
    """Returns the cache entry for each query's output. Its key covers everything that the output depends on."""
    engine = plan.engine
    checkpoint = engine.checkpoint
    shared_inputs: dict[str, Any] = {
        "weights": checkpoint.weights,
        "adapter": checkpoint.adapter,
        "config": digest_of(folder.json("config.json")),
        "variant": checkpoint.model.variant,
        "dtype": parity.reference_dtype,
        "versions": {"format": "2", "transformers": version("transformers"), "torch": version("torch")},
    }
    if parity.reference_gpu is not None:  # a GPU's sums round differently
        shared_inputs["device"] = "cuda"
    if checkpoint.model.score_cap:  # an entry without this may come from a fused attention, which has no cap
        shared_inputs["attention"] = "eager"
    rounding_inputs = [engine.quantization, engine.backend, engine.versions, checkpoint.parallel.tp, checkpoint.dtype]

    entries = []
    for query in queries:
        inputs = shared_inputs | {"question": digest_of(query)}
        if query.rounded:
            inputs["rounding"] = digest_of(rounding_inputs)
        entries.append(CacheEntry(Path(plan.cache_dir), "reference", inputs))
    return entries


def _make_request(
    engine: EngineSpec,
    parity: ParityPlan,
    folder: Folder,
    adapter_dir: str | None,
    queries_by_file: Mapping[str, ReferenceQuery],
) -> ReferenceRequest:
    """Returns the request for the reference's process, having downloaded any weights that are not here yet."""
    model = engine.checkpoint.model
    file_names = [folder.fetch(name).name for name in weight_files(folder)]
    request = ReferenceRequest(
        folder=str(folder.path),
        weight_files=file_names,
        adapter=adapter_dir,
        variant=model.variant,
        dtype=parity.reference_dtype,
        queries=dict(queries_by_file),
        engine=engine,
        model_class=parity.reference_class,
        transformers_unpacks=parity.transformers_unpacks,
    )
    if parity.reference_by_layer:
        max_batch_tokens = HIDDEN_STATE_BYTES // (4 * model.hidden_size)
        request = replace(request, num_layers=model.num_layers, max_batch_tokens=max_batch_tokens)
    if parity.reference_gpu is not None:
        request = replace(request, device=f"cuda:{parity.reference_gpu}")
    return request


def _copy_into_entry(output: Path, entry_folder: Path) -> None:
    shutil.copyfile(output, entry_folder / _OUTPUT_FILE)
