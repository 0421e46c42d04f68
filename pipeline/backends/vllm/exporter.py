"""Says how `backend=vllm` is deployed: always on vLLM's own server."""

from pipeline.backends.exporter import BackendServer, ContainerRequirements, Exporter
from pipeline.backends.vllm import deployment, export
from pipeline.backends.vllm.options import LIBRARY
from pipeline.backends.vllm.serving import VllmProcess
from pipeline.spec.plan import Plan


class VllmExporter(Exporter):
    """Serves and exports with `vllm serve`."""

    server = BackendServer(
        name=LIBRARY,
        command=export.command,
        check=deployment.check,
        start=VllmProcess,
        write=export.write,
        image=export.image,
    )

    def container_requirements(self, plan: Plan) -> ContainerRequirements:
        """Returns that vLLM's image has all that is needed, and compiles its kernels on a GPU."""
        return ContainerRequirements({}, image=export.image(plan).name, compiles_kernels=plan.device.is_gpu)
