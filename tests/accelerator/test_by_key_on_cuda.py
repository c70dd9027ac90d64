"""ByKey on a real GPU, in one process."""

import pytest
import torch
from helpers import same
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from metricsync import ByKey

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


def scores(**options):
    return MetricCollection([BinaryAccuracy(**options), BinaryAUROC(**options)])


@pytest.mark.parametrize("compute_on_cpu", [False, True])
@pytest.mark.parametrize("are_logits", [False, True])
def test_slices_of_few_rows_get_the_values_of_all_their_rows(are_logits, compute_on_cpu):
    torch.manual_seed(0)
    keys, logits, labels = torch.arange(256) % 16, torch.randn(256), torch.randint(-1, 2, (256,))
    inputs = logits if are_logits else logits.sigmoid()
    sliced, other = (ByKey(scores(ignore_index=-1), compute_on_cpu=compute_on_cpu).to(DEVICE) for _ in "ab")
    for step, rows in enumerate(torch.arange(256).split(32)):
        (sliced, other)[step % 2].update(keys[rows], inputs[rows].to(DEVICE), labels[rows].to(DEVICE))
    sliced.merge_state(other)
    expected = {
        key: scores(ignore_index=-1)(logits[keys == key].sigmoid(), labels[keys == key]) for key in range(16)
    }
    same(sliced.compute(), expected, check_device=False)
    states = sliced.union.unpack(sliced.slices, sliced.device)[0]
    devices = {item.device.type for member in states for item in member.get("preds", [])}
    assert devices == {"cpu" if compute_on_cpu else DEVICE}
