import resource
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import exactly, logged, on_ranks, rank, refusal, same, same_error, world

import metricsync
from metricsync import MismatchError, StateError, all_cat, all_gather
from metricsync.comm import channel_for, messages
from metricsync.testing import collectives_started


def predictions(owner, rows):
    draws = torch.rand(rows, 3, generator=torch.Generator().manual_seed(owner))
    return {
        "logits": draws.t().contiguous().t(),
        "pair": (draws[:, 0].bfloat16(), (draws[:, 1] * 2**40).long()),
        "ids": [f"é{owner}"] * 3,
        "array": draws.numpy(),
        "blob": bytes([owner]) * rows,
    }


def gather_by_every_route(padded):
    with mock.patch.object(messages, "_MOST_DIRECT_RANKS", 0 if padded else 16):
        for sizes in ([2, 0, 5], [9001, 7003, 8002], [30_000, 1, 0]):
            parts = [predictions(owner, rows) for owner, rows in enumerate(sizes)]
            for chunk, dst in [(None, None), (50_001, None), (None, 2), (50_001, 0)]:
                metricsync.configure(chunk_bytes=chunk if rank() else None)
                gathered, joined = (gather(parts[rank()], dst=dst) for gather in (all_gather, all_cat))
                if dst not in (None, rank()):
                    assert gathered is None and joined is None
                    continue
                for found, part in zip(gathered, parts, strict=True):
                    exactly(*([one["logits"], one["pair"], one["array"]] for one in (found, part)))
                    assert (found["ids"], found["blob"]) == (part["ids"], part["blob"])
                exactly(joined["logits"], torch.cat([part["logits"] for part in parts]))
                exactly(joined["pair"], tuple(map(torch.cat, zip(*(part["pair"] for part in parts)))))
                exactly(joined["array"], np.concatenate([part["array"] for part in parts]))
                assert joined["ids"] == ["é0"] * 3 + ["é1"] * 3 + ["é2"] * 3


@pytest.mark.parametrize(
    ("padded", "store"), [(False, "tcp"), (True, "tcp"), (False, "file"), (True, "file")]
)
def test_every_route_delivers_the_same(ranks, padded, store):
    ranks.run(gather_by_every_route, padded, world=3, store=store)


@on_ranks()
def test_a_manifest_too_large_for_the_store_travels_in_steps():
    metricsync.configure(chunk_bytes=100_000)
    parts = [{"text": "x" * 400_000, "tensor": torch.ones(3)}, {"text": "", "tensor": torch.ones(40_000)}]
    gathered = all_gather(parts[rank()])
    assert [found["text"] for found in gathered] == [part["text"] for part in parts]
    exactly([found["tensor"] for found in gathered], [part["tensor"] for part in parts])


@on_ranks()
def test_what_a_rank_posts_on_the_store_is_bounded():
    roll_call, before = channel_for(None).roll_call, collectives_started()
    with mock.patch.object(roll_call, "call", wraps=roll_call.call) as call:
        for value in (torch.ones(10**6), ["text"] * 10**5, torch.ones(10)):
            all_gather(value)
    assert max(len(one.args[1]) for one in call.call_args_list) < 200
    assert collectives_started() - before == 2


@on_ranks()
def test_results_share_no_storage():
    mine = torch.ones(4)
    gathered = all_gather([mine, mine])
    tensors = [mine, *gathered[0], *gathered[1], all_cat(mine), *metricsync.dist_sync_fn(mine)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 8


@on_ranks(world=3)
def test_what_all_cat_accepts():
    exactly(all_cat(torch.tensor(rank())), torch.arange(3))
    exactly(all_cat(torch.ones(1) if rank() else torch.tensor([2])), torch.tensor([2.0, 1, 1]))
    for nothing in (None, [], torch.tensor([])):
        exactly(all_cat(torch.ones(1, 2).long() if rank() else nothing), torch.ones(2, 2).long())
    exactly(all_cat([torch.ones(rank()), torch.zeros(1)]), [torch.ones(3), torch.zeros(3)])
    exactly(
        all_cat([{"boxes": torch.ones(rank(), 4)}] * rank()), [{"boxes": torch.ones(n, 4)} for n in (1, 2, 2)]
    )
    keys = [np.int64(3), b"id", (1.5, b"x")]
    exactly(all_cat(dict.fromkeys(keys, torch.ones(1))), dict.fromkeys(keys, torch.ones(3)))
    assert all_cat({"seen": rank(), "none": None}) == {"seen": [0, 1, 2], "none": None}


def cannot_join(values, cls):
    return refusal(cls, all_cat, values[rank()])


@pytest.mark.parametrize(
    ("values", "cls", "words"),
    [
        (
            [{"x": torch.ones(2, n)} for n in (7, 8)],
            MismatchError,
            ["['x']", "rank 0: shape (2, 7)", "(2, 8)"],
        ),
        ([{"x": 1}, {"y": 1}], MismatchError, ["keys 'x'", "keys 'y'"]),
        ([[torch.ones(1)] * n for n in (1, 2)], MismatchError, ["a list of 1", "all_gather"]),
        ([1, range(2)], StateError, ["rank 1", "type range"]),
    ],
)
def test_what_cannot_be_joined_is_refused(ranks, values, cls, words):
    same_error(ranks, cannot_join, values, cls, words=words)


@pytest.mark.parametrize("how", ["all_cat", "all_gather", "own rows"])
@on_ranks(world=3)
def test_ddp_gradients_equal_one_process(how):
    def model():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 3)

    def loss(rows, everything):
        return (rows @ everything.t()).logsumexp(1).sum() / len(everything)

    batches = torch.rand(7, 4, generator=torch.Generator().manual_seed(0)).split([5, 0, 2])
    single, parallel = model(), torch.nn.parallel.DistributedDataParallel(model())
    whole = single(torch.cat(batches))
    loss(whole, whole).backward()
    mine = parallel(batches[rank()])
    if how == "all_gather":
        everything = torch.cat(all_gather(mine, sync_grads=True))
    else:
        everything = all_cat({"z": mine, "labels": torch.arange(len(mine))}, sync_grads=True)["z"]
    (loss(mine, everything) * world() if how == "own rows" else loss(everything, everything)).backward()
    same(parallel.module.weight.grad, single.weight.grad)
    assert not all_cat(mine).requires_grad


@on_ranks()
def test_a_rank_with_nothing_to_give_joins_the_backward_pass():
    mine = torch.ones(2, requires_grad=True) if rank() else None
    all_cat(mine, sync_grads=True).sum().backward()
    assert mine is None or mine.grad.tolist() == [2, 2]


def test_without_a_group_the_value_is_local():
    mine = torch.ones(2, requires_grad=True)
    exactly(all_gather({"x": mine}), [{"x": mine}])
    exactly(all_cat(torch.tensor(3), dst=0), torch.tensor([3]))
    assert all_cat(mine, sync_grads=True).requires_grad and all_cat(mine).data_ptr() != mine.data_ptr()
    for options in ({"dst": 1}, {"dst": "0"}, {"dst": False}, {"dst": 0, "sync_grads": True}):
        with pytest.raises((TypeError, ValueError), match="dst"):
            all_cat(mine, **options)


@on_ranks(world=3)
def test_dst_is_a_global_rank():
    group = dist.new_group([1, 2])
    if rank():
        assert all_gather(rank(), group, dst=2) == ([1, 2] if rank() == 2 else None)


def extra_memory(dst):
    size = 600 * 2**20
    mine = torch.ones(size if rank() == 1 else 5, dtype=torch.uint8)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with mock.patch.object(messages, "_PROGRESS_SECONDS", 0), logged(30) as lines:
        joined = all_cat(mine, dst=dst)
    assert "moved 600 of 600 MiB" in lines[-1]
    result = 0 if joined is None else len(joined)
    assert result == (size + 10 if dst in (None, rank()) else 0) and (not result or joined.min() == 1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - result


@pytest.mark.parametrize("dst", [0, None])
def test_a_large_skewed_payload_needs_little_beyond_the_result(ranks, dst):
    ranks.close()  # the peak of earlier tests would hide this one's
    assert max(ranks.run(extra_memory, dst, world=3)) < 128 * 2**20


@on_ranks()
def test_the_profiler_sees_an_exchange():
    with torch.profiler.profile() as recording:
        all_gather(1)
    assert "metricsync::exchange" in {event.name for event in recording.events()}


@on_ranks(world=3)
def test_pad_value_fills_the_ends_of_narrow_rows():
    parts = [torch.ones(2, 1, 3), torch.tensor([]), torch.full((1, 2, 2), 2.0)]
    expected = torch.full((3, 2, 3), -1.0)
    expected[:2, :1], expected[2:, :, :2] = parts[0], parts[2]
    own = parts[rank()].requires_grad_()
    value = {"wide": own, "array": own.detach().numpy(), "even": torch.tensor([rank()])}
    joined = all_cat(value, pad_value=-1, sync_grads=True)
    exactly(joined, {"wide": expected, "array": expected.numpy(), "even": torch.arange(3)})
    (joined["wide"] * (rank() + 1)).sum().backward()
    exactly(own.grad, torch.full_like(own, 6))
    exactly(all_cat(own, dst=1, pad_value=-1), expected if rank() == 1 else None)

    assert "pad_value=" in refusal(MismatchError, all_cat, own)
    assert "cannot hold" in refusal(MismatchError, all_cat, own.byte(), dst=0, pad_value=-1)
    assert "number of dimensions" in refusal(
        MismatchError, all_cat, torch.ones([1] * (rank() + 1)), pad_value=0
    )
