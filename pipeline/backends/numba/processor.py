"""The processor that code is compiled for, and the compilation of LLVM IR for it."""

import os
from functools import cache
from typing import NamedTuple, Self

import llvmlite.binding as llvm


class Processor(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str  # such as "+avx2,-avx512f"

    @classmethod
    @cache
    def host(cls) -> Self:
        """Returns this machine's processor, as limited by Numba's variables NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""
        cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
        features = os.environ.get("NUMBA_CPU_FEATURES") or llvm.get_host_cpu_features().flatten()
        return cls(llvm.get_process_triple(), cpu, features)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    def has(self, feature: str) -> bool:
        """Returns whether the processor has the feature, which is named as in LLVM."""
        return f"+{feature}" in self.features.split(",")

    def machine(self) -> llvm.TargetMachine:
        """Returns a new code generator for the processor."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=3, jit=True)

    def compile(self, source: str) -> bytes:
        """Returns an object file for a module of LLVM IR."""
        # The scheduler would load all of a tile's inputs first, and spill its sums. Processors reorder well enough.
        llvm.set_option("pipeline", "-enable-misched=false")
        machine = self.machine()
        module = llvm.parse_assembly(source)
        module.triple = self.triple
        module.data_layout = str(machine.target_data)
        module.verify()

        # The kernels are written in vectors already, so these passes would only make more code.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = False
        options.loop_interleaving = False
        options.loop_unrolling = False
        options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        object_file: bytes = machine.emit_object(module)
        return object_file
