import torch
import triton
import triton.language as tl

from pipeline.kernels.launching import current_sm, pdl_options, wait_for_inputs


@triton.jit
def _row_sums(x, out, blocks, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    total = tl.zeros([16], tl.float32)
    for block in range(blocks):
        total += tl.load(x + (tl.program_id(0) * blocks + block) * 16 + tl.arange(0, 16))
    tl.store(out + tl.program_id(0), total.sum())


def row_sums(x):
    out = x.new_empty(len(x))
    _row_sums[(len(x),)](x, out, x.shape[1] // 16, **pdl_options())
    return out


def test_a_kernel_that_waits_sees_its_inputs(device):
    x = torch.randn(32, 48, device=device)
    torch.testing.assert_close(row_sums(row_sums(x)[None]), x.sum()[None])


def test_it_waits_from_sm90_on(compiled):
    row_sums(torch.randn(4, 48))
    (kernel,) = compiled
    assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (current_sm() >= 90)
