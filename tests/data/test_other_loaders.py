"""`lockstep` and `predict` on the loaders of Accelerate, torchdata, datasets and Lightning."""

import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from data_helpers import (
    Stream,
    Wrapper,
    accelerator_here,
    counted,
    no_warnings,
    own_samples,
    refused,
    rounded_up,
)
from helpers import on_ranks, rank, refusal, world
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

import metricsync
from metricsync import ShardSampler, lockstep, predict

DATA = list(range(13))
WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}


def needs(*packages):
    return pytest.mark.skipif(not all(map(find_spec, packages)), reason=f"needs {packages}")


@needs("accelerate")
@on_ranks(world=3)
def test_accelerate_with_any_options():
    with accelerator_here() as prepare, no_warnings():
        for options in (
            {},
            {"even_batches": False},
            {"split_batches": True},
            {"dispatch_batches": True},
            {"dispatch_batches": True, "split_batches": True},
            {"dispatch_batches": False},
            {"dispatch_batches": False, "split_batches": True},
        ):
            for data in (DATA[:1], DATA):
                for loader in (DataLoader(data, 3, shuffle=True), DataLoader(Stream(data), 3)):
                    prepared = prepare(loader, **options)
                    assert counted(prepared) == predict(abs, prepared).tolist() == data, (options, loader)
                    assert prepared.iteration == 2 or len(data) == 1
        assert counted(prepare(DataLoader(Stream([])))) == []


@needs("accelerate")
@on_ranks(world=3)
def test_accelerate_with_samplers_of_the_users_own():
    from accelerate import skip_first_batches

    with accelerator_here() as prepare:
        assert counted(prepare(DataLoader(DATA, batch_sampler=[[0, 1], [2], [3, 4], [5, 6]]))) == DATA[:7]
        assert counted(Wrapper(prepare(DataLoader(DATA, 2))), abs) == DATA
        assert counted(skip_first_batches(prepare(DataLoader(DATA, 2)), 1)) == DATA[6:]
        for sampler in (ShardSampler(DATA), DistributedSampler(DATA), rounded_up(13)):
            assert counted(prepare(DataLoader(DATA, 2, sampler=sampler))) == DATA
        sharded = prepare(DataLoader(DATA, 2, sampler=ShardSampler(DATA)))
        assert (len(lockstep(sharded)), len(lockstep(skip_first_batches(sharded, 1)))) == (3, 2)
        with pytest.warns(UserWarning, match="drops samples"):
            assert counted(prepare(DataLoader(DATA[:8], 2, drop_last=True))) == DATA[:6]

        on_device = prepare(DataLoader(DATA[:2], 2))
        on_device.device = torch.device("meta")
        assert [batch.is_meta for batch, _ in lockstep(on_device)] == [True]

        own = DATA[rank() : 12 : 3]
        for loader in (
            prepare(DataLoader(own, 2)),
            prepare(DataLoader(Stream(own), 2)),
            prepare(DataLoader(Stream(own), 2), dispatch_batches=False),
            prepare(DataLoader(DATA, 2, sampler=ShardSampler(DATA)), dispatch_batches=True),
        ):
            assert "sharded twice" in refused(loader)
        assert "read by no rank" in refused(prepare(DataLoader(DATA, 2, sampler=ShardSampler(DATA, 2, 0))))
        assert "same seed" in refused(prepare(DataLoader(DATA, 2, sampler=DATA[rank() :] + DATA[: rank()])))
        assert "reads a loader that pads" in refused(Wrapper(prepare(DataLoader(Stream(DATA)))))


@needs("accelerate")
@on_ranks(world=3)
def test_an_error_in_the_dispatcher_reaches_every_rank_with_its_own_text():
    with accelerator_here() as prepare:
        for good in (0, 1, 7):
            for options in ({}, {"split_batches": True}):
                broken = prepare(DataLoader(Stream([*range(good), None]), 3), **options)
                assert "a damaged file" in refusal(
                    metricsync.SyncError if rank() else OSError, counted, broken
                )
        for narrow, total in ((1, 9), (4, 9), (4, 5)):
            widths = Stream([torch.ones(1 + (index >= narrow)) for index in range(total)])
            message = refusal(RuntimeError, list, lockstep(prepare(DataLoader(widths))))
            assert ("dispatch_batches" if total == 9 else "Sizes of tensors") in message


@needs("accelerate")
@on_ranks(world=4)
def test_accelerate_under_tensor_parallelism():
    from accelerate.data_loader import prepare_data_loader

    def prepared(loader, mesh, **options):
        return prepare_data_loader(loader, "cpu", put_on_device=True, torch_device_mesh=mesh, **options)

    with accelerator_here():
        one_model = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))
        two_models = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
        alone, _ = dist.new_subgroups(1)
        for loader in (DataLoader(DATA, 4), DataLoader(Stream(DATA), 4)):
            for dispatch in (True, False):
                ours = prepared(loader, one_model, dispatch_batches=dispatch)
                assert own_samples(lockstep(ours)) == DATA
                assert predict(abs, ours).tolist() == predict(abs, ours, group=alone).tolist() == DATA
            ours = prepared(loader, two_models, dispatch_batches=False)
            assert (
                predict(abs, ours).tolist() == counted(ours, group=two_models.get_group("dp_shard")) == DATA
            )
            for mesh, split in ((two_models, False), (one_model, True)):
                ours = prepared(loader, mesh, dispatch_batches=True, split_batches=split)
                assert "dispatch_batches=False" in refused(ours)
        assert len(lockstep(prepared(DataLoader(DATA, 4), one_model, dispatch_batches=True))) == 4


@needs("accelerate")
@on_ranks()
def test_a_wrapper_around_a_prepared_loader_that_shuffles():
    with accelerator_here() as prepare:
        for wrap in (Wrapper, lambda loader: (-batch for batch in loader)):
            for seedable in (False, True):
                loaders = []
                for _ in range(2):
                    torch.manual_seed(0 if seedable else rank())
                    loaders.append(prepare(DataLoader(DATA, 2, shuffle=True), use_seedable_sampler=seedable))
                for _ in range(2):
                    seen = own_samples(lockstep(wrap(loaders[0])), abs)
                    assert seen == torch.cat(list(loaders[1])).tolist()[: len(seen)]
                    assert sorted(metricsync.all_cat(seen)) == DATA


class Opened(Stream):
    def __iter__(self):
        return ((sample, self.worker) for sample in self.samples)


def open_stream(_):
    get_worker_info().dataset.dataset.worker = os.getpid()


@needs("accelerate")
@on_ranks()
def test_a_prepared_streams_workers_see_it_and_persist_and_a_plain_loop_still_pads():
    with accelerator_here() as prepare:
        loader = DataLoader(Opened(DATA), 2, worker_init_fn=open_stream, persistent_workers=True, **WORKER)
        loader, workers = prepare(loader, dispatch_batches=False), set()
        for _ in range(2):
            assert counted(loader, lambda batch: workers.update(batch[1].tolist()) or batch[0]) == DATA
            assert sum(len(batch[0]) for batch in loader) == 8
        assert len(workers) == 1


def counted_across_a_restart(make_loader, stop):
    first, second = make_loader(), make_loader()
    seen = own_samples(lockstep(first), stop=stop)
    second.load_state_dict(first.state_dict())
    return sorted(metricsync.all_cat(seen + own_samples(lockstep(second))))


@needs("torchdata")
@pytest.mark.parametrize("options", [{}, {**WORKER, "snapshot_every_n_steps": 2}])
@on_ranks()
def test_a_stateful_loader_resumes_after_any_step(options):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    own = DATA[:4] if rank() else DATA[4:]
    makers = (
        lambda: StatefulDataLoader(DATA, 2, sampler=DistributedSampler(DATA), **options),
        lambda: StatefulDataLoader(DATA, 2, sampler=StatefulDistributedSampler(DATA), **options),
        lambda: StatefulDataLoader(DATA, batch_sampler=[[key] for key in rounded_up(13)], **options),
        lambda: StatefulDataLoader(own, 2, shuffle=True, **options),
        lambda: StatefulDataLoader(Stream(own), 2, **options),
    )
    for number, make in enumerate(makers):
        for stop in (3,) if options else (1, 4):  # by step 4, one rank has run out
            assert counted_across_a_restart(make, stop) == DATA, (number, stop)
    assert counted_across_a_restart(makers[0], None) == sorted(DATA * 2)


@needs("torchdata")
@on_ranks()
def test_a_saved_position_is_what_a_plain_loop_would_save():
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    ours, plain = (StatefulDataLoader(DATA, 2, sampler=StatefulDistributedSampler(DATA)) for _ in range(2))
    assert ours.state_dict() == plain.state_dict()  # which starts their iterators
    for _ in zip(lockstep(ours), plain, range(2)):
        assert ours.state_dict() == plain.state_dict()

    first, second = (DataLoader(DATA, 2, sampler=StatefulDistributedSampler(DATA)) for _ in range(2))
    seen = own_samples(lockstep(first), stop=2)
    second.sampler.load_state_dict(first.sampler.state_dict())
    assert sorted(metricsync.all_cat(seen + own_samples(lockstep(second)))) == DATA


@needs("accelerate", "torchdata")
@on_ranks()
def test_accelerates_stateful_loader_resumes():
    with accelerator_here() as prepare:
        for data, options in ((DATA, {}), (DATA, WORKER), (Stream(DATA), {})):

            def make(data=data, options=options):
                return prepare(
                    DataLoader(data, 2, **options), use_stateful_dataloader=True, dispatch_batches=False
                )

            for stop in (1, 3):
                assert counted_across_a_restart(make, stop) == DATA, (data, options, stop)


@needs("accelerate", "datasets")
@on_ranks()
def test_streams_from_datasets():
    import datasets
    from datasets.distributed import split_dataset_by_node

    def ids(batch):
        return batch["id"]

    stream = datasets.Dataset.from_dict({"id": DATA}).to_iterable_dataset(num_shards=4)
    own = split_dataset_by_node(stream, rank(), world())
    with accelerator_here() as prepare:
        assert counted(DataLoader(own, 2), ids) == DATA
        for dispatch in (False, True):
            assert counted(prepare(DataLoader(stream, 2), dispatch_batches=dispatch), ids) == DATA
            assert "sharded twice" in refused(prepare(DataLoader(own, 2), dispatch_batches=dispatch))
    with pytest.warns(UserWarning, match="drops samples"):
        assert (
            len(counted(DataLoader(own.batch(4, drop_last_batch=True).with_format("torch"), None), ids)) == 8
        )


@needs("transformers")
@on_ranks()
def test_the_stream_shard_of_transformers():
    from transformers.trainer_pt_utils import IterableDatasetShard

    shard = IterableDatasetShard(Stream(DATA), 2, num_processes=2, process_index=rank())
    assert counted(DataLoader(shard, 2)) == predict(abs, DataLoader(shard, 2)).tolist() == DATA


@needs("lightning")
@on_ranks(world=3)
def test_lightnings_sampler_around_the_users():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
    from lightning.fabric.wrappers import _FabricDataLoader

    def loader(keys):
        return DataLoader(DATA, 2, sampler=DistributedSamplerWrapper(keys))

    for keys in (DATA[:11], [*DATA, 0], [0, 0, 0, 1, 1, 2, 5]):
        assert counted(loader(keys)) == sorted(keys)
    assert "use_distributed_sampler=False" in refused(loader(rounded_up(13)))

    fabrics = _FabricDataLoader(DataLoader(DATA, 2, sampler=DistributedSampler(DATA)), torch.device("cpu"))
    assert counted(fabrics) == predict(abs, fabrics).tolist() == DATA and fabrics.sampler.epoch == 1
