import collections
import json
import struct
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from metricsync import TransportError, compact, manifest
from metricsync.memory import as_bytes, from_bytes
from metricsync.wire import Packed, Unsendable

DTYPES = [
    dtype for dtype, name in manifest.DTYPE_NAMES.items() if name.startswith(("float", "bfloat", "complex"))
]
DTYPES += [
    torch.bool,
    torch.uint8,
    torch.uint16,
    torch.uint64,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
]


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 3), max_size=3))
    size = torch.Size(shape).numel() * dtype.itemsize
    raw = draw(st.binary(min_size=size + 16, max_size=size + 16))
    data = from_bytes(raw) % 2 if dtype is torch.bool else from_bytes(raw)
    tensor = data[16:].view(dtype).view(shape)
    movable = "x2" not in str(dtype)  # torch cannot copy packed dtypes
    return tensor.transpose(0, -1) if shape and movable and draw(st.booleans()) else tensor


keys = (
    st.none() | st.integers() | st.text(st.characters()) | st.binary() | st.tuples(st.integers(), st.text())
)
atoms = keys | st.booleans() | st.floats() | st.complex_numbers() | st.sampled_from(DTYPES) | tensors()
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, as_bytes(value).tolist()
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, (float, complex)):
        return type(value), struct.pack("dd", value.real, value.imag)
    if isinstance(value, (list, tuple, dict)):
        return type(value), [bits(item) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value), value


def arrive(packed, body):
    parsed = manifest.parse(packed.head, packed.size)
    return parsed.build([leaf.view(body) for leaf in parsed.leaves])


@given(values, st.sampled_from([16, 48, 4096]))
def test_any_value_survives_bit_for_bit(value, step):
    packed = Packed(value)
    assert bits(arrive(packed, from_bytes(packed.body()))) == bits(value)
    chunked = torch.zeros(packed.size, dtype=torch.uint8)
    for offset in range(0, packed.size, step):
        packed.fill(chunked[offset : offset + step], offset)
    assert bits(arrive(packed, chunked)) == bits(value)


@pytest.mark.parametrize(
    "value",
    [
        "\ud83d\ude00 stays two surrogates",
        -(10**5000),
        np.arange(6.0).reshape(2, 3)[:, ::-1],
        np.float32(1.5),
        collections.Counter(a=2),
        collections.OrderedDict(b=1, a=2),
        {1, "a"},
        torch.Size([2, 3]),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(1).expand(5),
        torch.arange(6.0)[::5][1:],
        torch.nn.Parameter(torch.ones(2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unusual_forms_survive(value):
    packed = Packed(value)
    assert bits(arrive(packed, from_bytes(packed.body()))) == bits(value)


def test_a_shared_tensor_is_sent_once():
    tensor = torch.ones(100)
    assert Packed([tensor, tensor], share=True).size == 400


def test_what_cannot_be_sent_is_named():
    cycle = []
    cycle.append(cycle)
    for value, word in [
        (object(), "type object"),
        (cycle, "cycle"),
        (torch.eye(2).to_sparse(), "to_dense"),
        (torch.ones(1, device="meta"), "meta"),
        (np.array(["a"]), "tolist"),
        (collections.namedtuple("Pair", "a b")(1, 2), "Pair"),
    ]:
        with pytest.raises(Unsendable, match=word):
            Packed({"key": [value]})


class Allocations(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def parse_watching_memory(head, size):
    tracemalloc.start()
    try:
        with Allocations() as allocations:
            return manifest.parse(head, size)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert allocations.elements == 0 and peak < 2**20


@given(values, st.data())
def test_a_damaged_manifest_is_refused_or_stays_within_its_body(value, data):
    packed = Packed(value)
    position = data.draw(st.integers(0, len(packed.head) - 1))
    patch = data.draw(
        st.binary(max_size=2) | st.sampled_from([b"-", b"9" * 12, b"[", b"{}", b"1.5", b"null"])
    )
    head = packed.head[:position] + patch + packed.head[position + data.draw(st.integers(0, 3)) :]
    try:
        parsed = parse_watching_memory(head, packed.size)
    except TransportError as error:
        assert "damaged" in str(error)
    else:
        assert all(0 <= leaf.start <= leaf.stop <= packed.size for leaf in parsed.leaves)
        parsed.build([leaf.view(from_bytes(packed.body())) for leaf in parsed.leaves])


@given(
    st.lists(st.integers(-(2**70), 2**70), min_size=1, max_size=4).filter(lambda s: min(s) < 0 or min(s) > 16)
)
def test_a_shape_that_its_body_cannot_hold_is_refused(shape):
    with pytest.raises(TransportError):
        parse_watching_memory(json.dumps([["T", 0], [["uint8", shape, 0]]]).encode(), 16)


@pytest.mark.parametrize(
    "head",
    [
        b"[" * 5000,
        b'[["l",' * 100 + b"0" + b"]" * 100 + b",[]]",
        b'[["T",-1],[["uint8",[0],0]]]',
        b'[["T",0],[["load",[0],0]]]',
        b'[["T",0],[["uint8",[0,4611686018427387904,4],0]]]',
        b'[["A",0],[["bfloat16",[0],0]]]',
        b'[["d",["l"],1],[]]',
        b"\x80\x04K\x01.",
    ],
    ids=range(8),
)
def test_malformed_manifests_are_refused(head):
    with pytest.raises(TransportError, match="damaged"):
        parse_watching_memory(head, 0)


def test_an_oversized_manifest_is_refused_on_both_sides():
    head = Packed("x" * 2000).head
    with mock.patch.object(manifest, "MOST_BYTES", 1000):
        with pytest.raises(TransportError, match="limit"):
            parse_watching_memory(head, 0)
        with pytest.raises(Unsendable, match="limit"):
            Packed("x" * 2000)


@given(st.integers(0, 99), st.sampled_from([0, 0.01, 0.12, 1]), st.integers(0, 62), st.booleans())
def test_compact_forms_are_lossless(seed, density, bits_used, signed):
    generator = torch.Generator().manual_seed(seed)
    shape = (3, 50_001)
    tensor = torch.randint(-(2**bits_used) if signed else 0, 2**bits_used + 1, shape, generator=generator)
    tensor = (tensor * (torch.rand(shape, generator=generator) < density)).t()
    block = compact.read(compact.shrink(tensor, may_omit_zeros=True))
    assert block.dense(torch.int64, tensor.device).equal(tensor)
    assert (block.index is not None) == (((tensor < 0) | (tensor > 1)).sum() <= tensor.numel() // 8)
    assert (block.ones is not None) == (
        block.index is not None and (tensor == 1).sum() >= tensor.numel() // 40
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
def test_a_run_splits_into_items_that_share_nothing(dtype):
    items = [torch.arange(1, 2 * length + 1).view(length, 2).to(dtype) for length in (0, 3, 1, 0, 2, 0)]
    run = compact.read(compact.bundle(items))
    assert isinstance(run, compact.Run)
    for _ in range(2):
        found = run.split(torch.device("cpu"))
        assert [item.untyped_storage().nbytes() for item in found] == [item.nbytes for item in items]
        for item, original in zip(found, items, strict=True):
            assert item.dtype == dtype and item.equal(original)
            item.zero_()
