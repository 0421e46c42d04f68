"""Every processor gives the same bits."""

import platform
import re
import shlex
import shutil
import struct
import subprocess
import sys
import sysconfig
from contextlib import chdir
from importlib.metadata import version

import llvmlite.binding as llvm
import pytest

from pipeline.backends.numba.compiler import kernels_ir
from pipeline.backends.numba.formats import BFLOAT12, PanelFormat, integer_format
from pipeline.backends.numba.processor import Processor
from pipeline.backends.numba.tiles import generate_product
from tests import tiny
from tests.backends.numba.engines import built, logits_from_subprocess, matrix_formats, with_outliers
from tests.backends.numba.steps import assert_same_bits, sample_logits
from tests.conftest import ROOT
from tests.hosts import need
from tests.quant.publishers import Compressed, publish

_AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
X86_TARGETS = {
    "avx2": _AVX2,
    "avxvnni": f"{_AVX2},+avxvnni",
    "avx512": f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl",
}
# The packages with compiled code that running an engine imports. Arm's Python takes the others from this one's.
ARM_WHEELS = ["llguidance", "llvmlite", "markupsafe", "ml_dtypes", "msgspec", "numpy", "psutil", "xxhash"]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="compares other processors with an x86")


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Returns engines that between them use every kernel and every type of weight, and all 256 levels of int8."""
    folder = tmp_path_factory.mktemp("engines")
    llama = tiny.native(folder / "llama", "llama", num_hidden_layers=1)
    gemma2 = tiny.VARIED["gemma2"](folder / "gemma2", num_hidden_layers=2, intermediate_size=102)
    gpt2 = tiny.native(folder / "gpt2", "gpt2", n_layer=1, activation_function="gelu")
    gpt_oss = tiny.VARIED["gpt_oss"](folder / "gpt_oss", num_hidden_layers=2)
    act_order = publish(llama, folder / "packed", Compressed(8, 16, symmetric=False, reordered=True))
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        bfloat16 = built(with_outliers(gemma2))
        assert matrix_formats(bfloat16) == {"bfloat12", "bfloat16"}  # the down projection is not whole blocks
        return {
            "bfloat16": bfloat16,
            "float16": built(gpt2, "dtype=float16"),
            "fp8": built(llama, "dtype=fp8"),
            "int8": built(llama, "dtype=int8"),
            "int4": built(gpt_oss, "dtype=int4"),
            "act_order": built(act_order),
        }


def assert_same_as_here(plans, **how):
    for name, logits in logits_from_subprocess(plans, **how).items():
        print(name)
        assert_same_bits(logits, sample_logits(plans[name]))


@pytest.mark.long
@pytest.mark.parametrize("name", X86_TARGETS)
def test_an_x86_with_fewer_features(plans, name):
    features = X86_TARGETS[name]
    if not all(Processor.host().has(feature) for feature in re.findall(r"[\w.]+", features)):
        pytest.skip(f"this processor cannot run code for {name}")
    assert_same_as_here(plans, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)


def undefined_symbols(object_file):
    """Returns the names that an ELF object file needs from elsewhere."""
    sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(object_file).sections()}
    return {
        sections[b".strtab"][name_offset:].partition(b"\0")[0].decode()
        for name_offset, section_index in struct.iter_unpack("<I2xH16x", sections[b".symtab"])
        if name_offset and not section_index
    }


@pytest.mark.long
@pytest.mark.parametrize("features", ["+neon", "+neon,+dotprod"])
def test_arm_code_needs_only_the_c_library(features):
    target = Processor("aarch64-unknown-linux-gnu", "generic", features)
    assert undefined_symbols(target.compile(kernels_ir())) - {"memcpy", "memset"} == {"clock_gettime", "syscall"}
    formats = [PanelFormat(dtype) for dtype in ("float32", "float16", "bfloat16")]
    formats += [BFLOAT12, integer_format(8, 32, "bfloat16", False), integer_format(4, 16, "float16", True)]
    for weight_format in formats:
        assert not undefined_symbols(target.compile(generate_product("product", target, weight_format)))


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    """Returns a folder with conda-forge's Python for aarch64, and with Arm's builds of this Python's packages."""
    need(shutil.which("qemu-aarch64"), "Debian's qemu-user")
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to install Python for Arm")
    prefix = tmp_path_factory.mktemp("arm") / "python"
    release = sysconfig.get_python_version()
    create = ["micromamba", "create", "-yq", "-p", prefix, "--platform", "linux-aarch64", "-c", "conda-forge"]
    subprocess.run([*create, f"python={release}", "sysroot_linux-aarch64>=2.28"], check=True, timeout=600)

    platforms = [f"--platform=manylinux{name}_aarch64" for name in ("2014", "_2_27", "_2_28", "_2_31")]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", prefix / "wheels"]
    subprocess.run(
        [*install, *platforms, *(f"{name}=={version(name)}" for name in ARM_WHEELS)], check=True, timeout=600
    )
    yield prefix
    shutil.rmtree(prefix)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"], ids=["dotprod", "no_dotprod"])
def test_arm_under_qemu(plans, arm_python, cpu):
    """Qemu shows the host's /proc/cpuinfo, so the features are stated. It refuses an instruction that `cpu` lacks."""
    sysroot = arm_python / "aarch64-conda-linux-gnu" / "sysroot"
    libraries = f"LD_LIBRARY_PATH={arm_python / 'lib'}:{sysroot / 'lib64'}"
    # The kernels are compiled in a child process, so `sys.executable` must be something that this machine can start.
    launcher = arm_python / "bin" / f"python-{cpu}"
    words = ["qemu-aarch64", "-cpu", cpu, "-L", sysroot, "-E", libraries, "-0", launcher, launcher.with_name("python")]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    launcher.chmod(0o755)
    assert_same_as_here(
        plans,
        python=[launcher],
        PYTHONPATH=f"{ROOT}:{arm_python / 'wheels'}:{sysconfig.get_path('purelib')}",
        NUMBA_CPU_NAME=cpu,
        NUMBA_CPU_FEATURES="+neon,+dotprod" if cpu == "neoverse-n1" else "+neon",
    )
