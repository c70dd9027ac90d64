"""A bound metric acts as a stock one does."""

import copy
import gc
import io
import pickle
import pickletools
import weakref
from pathlib import Path

import pytest
import torch
import torchmetrics
from helpers import Holder, binary, exactly, logged, on_ranks, ours, rank, same
from torchmetrics import CatMetric, Metric, MetricCollection, SumMetric, wrappers
from torchmetrics.classification import BinaryAccuracy
from torchmetrics.regression import MeanSquaredError
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import metricsync
from metricsync.compat import torchmetrics_names


def by_torch_save(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


COPIES = [
    copy.copy,
    copy.deepcopy,
    Metric.clone,
    lambda value: pickle.loads(pickle.dumps(value)),
    by_torch_save,
]


def test_it_looks_like_stock():
    stock, late = BinaryAccuracy(), BinaryAccuracy()
    late.dist_sync_fn = metricsync.dist_sync_fn
    stock.persistent(True)
    stock.update(*binary(0, 9))
    for metric in (ours(BinaryAccuracy), metricsync.wrap(BinaryAccuracy()), late):
        assert metric.dist_sync_fn is metricsync.dist_sync_fn and type(metric) is BinaryAccuracy
        assert repr(metric) == repr(stock) and not list(metric.children()) and not metric.state_dict()
        metric.persistent(True)
        metric.load_state_dict(stock.state_dict())
        exactly(metric.state_dict(), stock.state_dict())
        BinaryAccuracy().load_state_dict(metric.state_dict())
    assert not any("metricsync" in getattr(value, "__module__", "") for value in vars(Metric).values())


@on_ranks()
def test_copies_sync_their_own_state():
    original = ours(Holder, torch.tensor(0), "sum")
    for index, make in enumerate(COPIES):
        metric = make(original)
        metric.update(index)
        with logged(10) as exchanges:
            assert metric.compute() == 2 * index and len(exchanges) == 1
    assert original.value == 0


@on_ranks()
def test_copies_of_a_collection_keep_one_exchange():
    original = metricsync.wrap(MetricCollection([SumMetric(), CatMetric()]))
    for metrics in (original.clone(prefix="p"), by_torch_save(original)):
        metrics.add_metrics({"late": SumMetric()})
        metrics.update(1.0)
        with logged(10) as exchanges:
            assert [value.sum() for value in metrics.compute().values()] == [2, 2, 2]
        assert len(exchanges) == 1 and "'late'" in exchanges[0]


def swap_unpickled(metrics):
    for index, metric in enumerate(metrics):
        metric.update(10**index)
    return sorted(metric.compute().item() for metric in metrics[:: -1 if rank() else 1])


def test_identities_survive_pickling_into_new_processes(ranks):
    first = ours(SumMetric)
    second = ours(SumMetric)
    assert ranks.run(swap_unpickled, [first, second]) == [[2, 20]] * 2


def test_shared_memory_is_left_behind():
    metric = SumMetric()
    metric.sum_value.share_memory_()
    assert not metricsync.wrap(metric).sum_value.is_shared()
    metric.sum_value.share_memory_()
    assert not copy.copy(metric).sum_value.is_shared()


def test_pickles_name_only_the_stored_format():
    data = pickle.dumps(metricsync.wrap(MetricCollection([SumMetric(), 2 * CatMetric()])), protocol=2)
    named = {
        argument for _, argument, _ in pickletools.genops(data) if str(argument).startswith("metricsync")
    }
    assert named == {
        "metricsync.batch compute_collection",
        "metricsync.binding restore",
        "metricsync.sync_fn dist_sync_fn",
    }


@pytest.mark.skipif(tuple(map(int, torchmetrics.__version__.split(".")[:2])) < (1, 9), reason="made with 1.9")
@pytest.mark.parametrize(("version", "rows"), [(1, torch.tensor([3.0, 3.0])), (2, torch.tensor(3.0))])
@on_ranks()
def test_a_pickle_of_each_format_opens(version, rows):
    """The second was wrapped with `local=["value"]`."""
    metrics = pickle.loads(Path(__file__).with_name(f"format_{version}.pickle").read_bytes())
    with logged(10) as exchanges:
        exactly(metrics.compute(), {"CatMetric": rows, "SumMetric": torch.tensor(6.0)})
    assert len(exchanges) == 1 and "'stored.SumMetric'" in exchanges[0]
    with metrics["SumMetric"].sync_context():
        assert metrics["SumMetric"].sum_value == 6
    assert () not in [value for value in vars(metrics["SumMetric"]).values() if type(value) is tuple]


@on_ranks()
def test_sync_unsync_and_their_errors():
    metric = ours(SumMetric)
    metric.persistent(True)
    metric.update(1)
    with pytest.raises(TorchMetricsUserError, match="already been un-synced"):
        metric.unsync()
    metric.sync(should_sync=False)
    metric.sync(distributed_available=lambda: False)
    metric.sync()
    assert metric.state_dict() == {"sum_value": 2}
    with pytest.raises(TorchMetricsUserError, match="already been synced"):
        metric.sync()
    with pytest.raises(TorchMetricsUserError, match="shouldn't be synced"):
        metric(1)
    metric.update(5)
    metric.unsync()
    assert metric.sum_value == 1
    with metric.sync_context(should_unsync=False):
        pass
    assert metric.sum_value == 2
    metric.unsync()
    with metric.sync_context(dist_sync_fn=lambda tensor, group: [tensor] * 7):
        assert metric.sum_value == 7
    with pytest.raises(KeyError), metric.sync_context():
        raise KeyError
    assert metric.sum_value == 1 and metric.compute() == 2


@on_ranks()
def test_forward_on_wrappers_gives_what_stock_gives():
    def drive(metric):
        torch.manual_seed(rank())
        return [*(metric(*binary(rank() + step, 9)) for step in range(3)), metric.compute()]

    for build in (
        lambda: wrappers.MinMaxMetric(BinaryAccuracy()),
        lambda: wrappers.BootStrapper(BinaryAccuracy(), 3),
        lambda: wrappers.BootStrapper(BinaryAccuracy(sync_on_compute=False), 3),
        lambda: BinaryAccuracy() + BinaryAccuracy(dist_sync_on_step=True),
        lambda: MetricCollection([BinaryAccuracy(dist_sync_on_step=True), MeanSquaredError()]),
    ):
        same(drive(metricsync.wrap(build())), drive(build()))


@on_ranks()
def test_options_that_turn_the_sync_off():
    for options in ({"sync_on_compute": False}, {"distributed_available_fn": lambda: False}):
        metrics = metricsync.wrap(MetricCollection({"mine": SumMetric(**options), "all": CatMetric()}))
        metrics.update(1.0)
        exactly(metrics.compute(), {"mine": torch.tensor(1.0), "all": torch.ones(2)})


@pytest.mark.skipif(not hasattr(Metric, "merge_state"), reason="too old")
@on_ranks()
def test_merged_state_counts():
    metric = ours(SumMetric)
    metric.merge_state({"sum_value": torch.tensor(3.0)})
    assert metric.compute() == 6


@on_ranks()
def test_plot_on_one_rank_after_compute():
    metric = ours(SumMetric)
    metric.update(1)
    metric.compute()
    if rank() == 0:
        assert metric.plot()[1].lines[0].get_ydata()[0] == 2


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.parametrize("in_collection", [False, True])
def test_scripting(in_collection):
    if in_collection and torchmetrics.__version__ == "1.4.3":
        pytest.skip("stock cannot script a collection in this version")
    module = metricsync.wrap(MetricCollection([BinaryAccuracy()])) if in_collection else ours(BinaryAccuracy)
    assert isinstance(torch.jit.script(module), torch.jit.ScriptModule)


class Model(torch.nn.Module):
    def __init__(self, on_step):
        super().__init__()
        self.error = MeanSquaredError(dist_sync_on_step=on_step)

    def forward(self, inputs):
        return self.error(2 * inputs, inputs)


@pytest.fixture
def new_ranks_afterwards(ranks):
    """The compiler leaves so many objects behind that they would slow each later search of the heap."""
    yield
    ranks.close()


@pytest.mark.usefixtures("new_ranks_afterwards")
@pytest.mark.parametrize("on_step", [pytest.param(False, marks=pytest.mark.slow), True])
@on_ranks(deadline=120)
def test_a_compiled_model(on_step):
    model = metricsync.wrap(Model(on_step))
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        for _ in range(2):
            same(compiled(torch.full((3,), 1.0 + rank())), torch.tensor(2.5 if on_step else 1.0 + 3 * rank()))
        same(model.error.compute(), torch.tensor(2.5))
        model.error.reset()


def test_a_dropped_metric_is_freed():
    reference = weakref.ref(metricsync.wrap(MetricCollection([SumMetric()]))["SumMetric"])
    gc.collect()
    assert reference() is None


def test_wrap_explains_what_it_cannot_take():
    with pytest.raises(TypeError, match="MetricCollection"):
        metricsync.wrap({"total": SumMetric()})
    with pytest.raises(TypeError, match="name=3"):
        metricsync.wrap(SumMetric(), name=3)
    with pytest.warns(UserWarning, match="dist_sync_fn of its own"):
        assert metricsync.wrap(SumMetric(dist_sync_fn=print)).dist_sync_fn is print


@pytest.mark.parametrize("name", ["WRAP_COMPUTE", "SYNC_DIST", "STEP_FORWARD"])
def test_a_missing_private_name_fails_at_once(monkeypatch, name):
    monkeypatch.delattr(Metric, getattr(torchmetrics_names, name))
    with pytest.raises(metricsync.VersionError, match=f"torchmetrics {torchmetrics.__version__}"):
        ours(SumMetric)
