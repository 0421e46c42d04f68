"""The stages that fill the cache: published weights to a checkpoint, and that to an engine with its tokenizer."""

from pathlib import Path

from pipeline.backends import BuildContext, backend
from pipeline.models import tokenizer
from pipeline.models.checkpoint import write_checkpoint
from pipeline.models.published import RandomWeights, open_weights
from pipeline.spec.artifacts import RANDOM_WEIGHTS
from pipeline.spec.plan import Plan
from pipeline.stages.observer import Observer
from pipeline.store.cache import Entry


def convert(plan: Plan, observer: Observer) -> bool:
    """Returns whether there was work to do; another process may have done it since the plan was made."""
    spec = plan.engine.checkpoint

    def make(folder: Path) -> None:
        observer.doing("fetching the weights")
        weights = RandomWeights(spec.model) if spec.weights == RANDOM_WEIGHTS else open_weights(plan.source, spec)
        observer.doing("writing each rank's tensors")
        write_checkpoint(folder, spec, weights.read, observer.progress)

    return Entry(Path(plan.cache_dir), "checkpoint", spec).ensure(make, plan.source, observer.doing)


def build(plan: Plan, observer: Observer) -> bool:
    """Returns whether there was work to do; another process may have done it since the plan was made."""
    engine, cache_dir = plan.engine, Path(plan.cache_dir)

    def make(folder: Path) -> None:
        observer.doing(f"building for {engine.backend}")
        checkpoint = Entry(cache_dir, "checkpoint", engine.checkpoint).path
        context = BuildContext(checkpoint, folder, cache_dir, plan.launch.devices, observer.doing, observer.progress)
        backend(engine.backend).build(engine, context)
        tokenizer.write_files(plan.tokenizer_files, folder)

    return Entry(cache_dir, "engine", engine).ensure(make, plan.source, observer.doing)
