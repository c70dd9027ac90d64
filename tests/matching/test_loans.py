import pytest
import torch
from torchmetrics import CatMetric, SumMetric

import metricsync
from metricsync import OrderError
from metricsync.adapter import bound_of
from metricsync.matching import Loans


def lent(metric):
    loans, tracked = Loans(), bound_of(metricsync.wrap(metric))
    metric.update(float("nan") if isinstance(metric, SumMetric) else 1.0)
    loans.hold(tracked, "result")
    return loans, tracked


@pytest.mark.parametrize("cls", [SumMetric, CatMetric])
def test_a_loan_is_taken_once_and_survives_a_copy_of_its_state(cls):
    loans, tracked = lent(cls(nan_strategy=0.0))
    for name, value in tracked.metric.metric_state.items():
        setattr(tracked.metric, name, [item.clone() for item in value] if cls is CatMetric else value.clone())
    loans.raise_if_void()
    assert tracked in loans and loans.take(tracked) == "result" and tracked not in loans


CHANGES = {
    "update": (SumMetric, lambda metric: metric.update(0)),
    "reset and update": (SumMetric, lambda metric: (metric.reset(), metric.update(0))),
    "in place": (SumMetric, lambda metric: metric.sum_value.add_(1)),
    "replaced": (SumMetric, lambda metric: setattr(metric, "sum_value", torch.tensor(7.0))),
    "reshaped": (SumMetric, lambda metric: setattr(metric, "sum_value", torch.zeros(2))),
    "appended": (CatMetric, lambda metric: metric.value.append(torch.ones(1))),
    "item replaced": (CatMetric, lambda metric: metric.value.__setitem__(0, torch.tensor(9.0))),
    "state added": (SumMetric, lambda metric: metric.add_state("zzz", [], "cat")),
}


@pytest.mark.parametrize("taken", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_any_change_voids_a_loan_until_the_other_ranks_know(name, taken):
    cls, change = CHANGES[name]
    loans, tracked = lent(cls(nan_strategy=0.0))
    change(tracked.metric)
    for call in [lambda: loans.take(tracked)] * taken + [loans.raise_if_void] * 2:
        with pytest.raises(OrderError, match=f"{cls.__name__}.*updated or reset after"):
            call()
    loans.mark_reported()
    loans.raise_if_void()
    assert tracked not in loans


def test_plain_items_beside_a_copied_tensor_void_no_loan():
    loans, tracked = lent(CatMetric())
    tracked.metric.value.append("a label")
    loans.hold(tracked, "result")
    tracked.metric.value[0] = tracked.metric.value[0].clone()
    assert loans.take(tracked) == "result"
