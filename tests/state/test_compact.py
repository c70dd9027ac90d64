import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from metricsync.state import compact


@given(st.integers(0, 99), st.sampled_from([0, 0.01, 0.12, 1]), st.integers(0, 62), st.booleans())
def test_compact_forms_are_lossless(seed, density, bits_used, signed):
    generator = torch.Generator().manual_seed(seed)
    shape = (3, 50_001)
    tensor = torch.randint(-(2**bits_used) if signed else 0, 2**bits_used + 1, shape, generator=generator)
    tensor = (tensor * (torch.rand(shape, generator=generator) < density)).t()
    block = compact.read(compact.shrink(tensor, may_omit_zeros=True))
    assert block.dense(torch.int64, tensor.device).equal(tensor)
    assert (block.positions is not None) == (((tensor < 0) | (tensor > 1)).sum() <= tensor.numel() // 8)
    assert (block.ones is not None) == (
        block.positions is not None and (tensor == 1).sum() >= tensor.numel() // 40
    )


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("count", [2, 300])
def test_any_number_of_compact_forms_add_up(dtype, count):
    generator = torch.Generator().manual_seed(count)
    rates = [torch.full((compact.LARGE + 3,), rate) for rate in (0.3, 0.001, 0.3, 200.0)]
    tensors = [torch.poisson(rate, generator).to(dtype) for rate in rates]
    tensors[0][0] = tensors[2][0] = 1
    tensors[0][1] = torch.iinfo(torch.int16).min
    for chosen in (tensors, tensors[2:3], tensors[1:]):
        blocks = [compact.read(compact.shrink(tensor, may_omit_zeros=True)) for tensor in chosen]
        total = compact.add_up(blocks * count, torch.int64, torch.device("cpu"))
        assert total.equal(torch.stack(chosen).sum(0) * count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_joined_list_splits_into_items_that_share_nothing(dtype):
    items = [torch.arange(1, 2 * length + 1).view(length, 2).to(dtype) for length in (0, 3, 1, 0, 2, 0)]
    run = compact.read(compact.bundle(items))
    assert isinstance(run, compact.JoinedList)
    for _ in range(2):
        found = run.split(torch.device("cpu"))
        assert [item.untyped_storage().nbytes() for item in found] == [item.nbytes for item in items]
        for item, original in zip(found, items, strict=True):
            assert item.dtype == dtype and item.equal(original)
            item.zero_()
