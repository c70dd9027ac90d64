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

from metricsync import TransportError, wire
from metricsync.tensors import as_bytes, from_bytes
from metricsync.wire import Unsendable, pack

DTYPES = [
    dtype for dtype, name in wire.DTYPE_NAMES.items() if name.startswith(("float", "bfloat", "complex"))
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


def arrive(message, body):
    parsed = wire.parse_manifest(message.manifest, message.size)
    return parsed.build([leaf.view(body) for leaf in parsed.leaves])


@given(values, st.sampled_from([16, 48, 4096]))
def test_any_value_survives_bit_for_bit(value, step):
    message = pack(value)
    assert bits(arrive(message, from_bytes(message.body()))) == bits(value)
    chunked = torch.zeros(message.size, dtype=torch.uint8)
    message.prepare_to_fill(chunked.device)
    for offset in range(0, message.size, step):
        message.fill(chunked[offset : offset + step], offset)
    assert bits(arrive(message, chunked)) == bits(value)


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
    message = pack(value)
    assert bits(arrive(message, from_bytes(message.body()))) == bits(value)


def test_a_shared_tensor_is_sent_once():
    tensor = torch.ones(100)
    assert pack([tensor, tensor], deduplicate=True).size == 400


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
            pack({"key": [value]})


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
            return wire.parse_manifest(head, size)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert allocations.elements == 0 and peak < 2**20


@given(values, st.data())
def test_a_damaged_manifest_is_refused_or_stays_within_its_body(value, data):
    message = pack(value)
    position = data.draw(st.integers(0, len(message.manifest) - 1))
    patch = data.draw(
        st.binary(max_size=2) | st.sampled_from([b"-", b"9" * 12, b"[", b"{}", b"1.5", b"null"])
    )
    head = message.manifest[:position] + patch + message.manifest[position + data.draw(st.integers(0, 3)) :]
    try:
        parsed = parse_watching_memory(head, message.size)
    except TransportError as error:
        assert "damaged" in str(error)
    else:
        assert all(0 <= leaf.start <= leaf.stop <= message.size for leaf in parsed.leaves)
        parsed.build([leaf.view(from_bytes(message.body())) for leaf in parsed.leaves])


@given(
    st.lists(st.integers(-(2**70), 2**70), min_size=1, max_size=4).filter(lambda s: min(s) < 0 or min(s) > 16)
)
def test_a_shape_that_its_body_cannot_hold_is_refused(shape):
    with pytest.raises(TransportError):
        parse_watching_memory(json.dumps([["T", 0], [["uint8", shape, "cpu", False]]]).encode(), 16)


@pytest.mark.parametrize(
    "head",
    [
        b"[" * 5000,
        b'[["l",' * 100 + b"0" + b"]" * 100 + b",[]]",
        b'[["T",-1],[["uint8",[0],"cpu",false]]]',
        b'[["T",0],[["load",[0],"cpu",false]]]',
        b'[["T",0],[["uint8",[0,4611686018427387904,4],"cpu",false]]]',
        b'[["A",0],[["bfloat16",[0],"cpu",false]]]',
        b'[["d",["l"],1],[]]',
        b"\x80\x04K\x01.",
    ],
    ids=range(8),
)
def test_malformed_manifests_are_refused(head):
    with pytest.raises(TransportError, match="damaged"):
        parse_watching_memory(head, 0)


def test_an_oversized_manifest_is_refused_on_both_sides():
    head = pack("x" * 2000).manifest
    with mock.patch.object(wire, "MOST_MANIFEST_BYTES", 1000):
        with pytest.raises(TransportError, match="limit"):
            parse_watching_memory(head, 0)
        with pytest.raises(Unsendable, match="limit"):
            pack("x" * 2000)


def test_a_value_that_only_repeats_itself_is_refused_without_being_walked():
    doubled = [1]
    for _ in range(40):
        doubled = [doubled, doubled]
    for value in (doubled, ["x" * 2**20] * 300, {"key": tuple(doubled)}):
        with pytest.raises(Unsendable, match="limit"):
            pack(value)


def test_what_is_nested_as_deeply_as_allowed_arrives():
    nested = [torch.ones(1)]
    for _ in range(wire.MOST_DEPTH - 1):
        nested = [nested]
    message = pack(nested)
    assert bits(arrive(message, from_bytes(message.body()))) == bits(nested)
    with pytest.raises(Unsendable, match="deeper"):
        pack([nested[0], nested])
