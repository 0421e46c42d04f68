"""The packers that the other tests use give the very tensors that each format's own library does."""

import importlib.util
import sys

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.models.test_transformers4 import pip_install
from tests.quant.publishers import SCHEMES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """source(path) runs one of their files. AutoGPTQ and AutoAWQ no longer import whole beside transformers."""
    folder = tmp_path_factory.mktemp("makers")
    pinned = ("auto-gptq==0.7.1", "autoawq==0.2.9", "compressed-tensors==0.21.0", "loguru")
    pip_install("--no-deps", "--no-compile", "--target", folder, *pinned)

    def run(path):
        spec = importlib.util.spec_from_file_location("theirs", folder / path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    sys.path.append(str(folder))
    yield run
    sys.path.remove(str(folder))


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(64, 128)


@pytest.mark.parametrize("name", ["gptq", "gptq_act_order", "gptq_3bit", "gptq_2bit"])
def test_autogptq(source, weight, name):
    scheme, linear = SCHEMES[name], torch.nn.Linear(128, 64, bias=False)
    linear.weight.data, (levels, scales, zeros, groups) = scheme.round(weight)
    theirs = source("auto_gptq/nn_modules/qlinear/qlinear_cuda.py").QuantLinear(
        scheme.bits, scheme.size or -1, 128, 64, False
    )
    theirs.pack(linear, scales.float(), zeros.clone(), groups.int())
    torch.testing.assert_close(scheme.pack(levels, scales.float(), zeros, groups), theirs.state_dict(), rtol=0, atol=0)


def test_autoawq(source, weight):
    restored, ours = SCHEMES["awq"](weight)
    unpack = source("awq/utils/packing_utils.py").dequantize_gemm
    assert unpack(ours["qweight"], ours["qzeros"], ours["scales"].float(), 4, 32).T.equal(restored)


@pytest.mark.parametrize("name", ["w4a16", "w4a16_zero_points", "w8a16", "w8a8", "fp8_channels"])
def test_compressed_tensors(source, weight, name):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    restored, ours = SCHEMES[name](weight)
    config = SCHEMES[name].config
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    theirs = compressor.decompress(ours | {"weight_scale": ours["weight_scale"].float()}, scheme)
    assert theirs["weight"].equal(restored)


def test_transformers_fp8_in_blocks(weight):
    restored, ours = SCHEMES["fp8_blocks"](weight)
    assert Fp8Dequantize(None)._dequantize_one(ours["weight"], ours["weight_scale_inv"]).equal(restored)
