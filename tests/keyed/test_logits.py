"""torchmetrics decides in each call whether it has logits. ByKey must decide once, on the whole batch."""

import inspect

import pytest
import torch
from helpers import refusal, same
from torchmetrics import Metric, MetricCollection, SumMetric, classification, wrappers
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryGroupStatRates
from torchmetrics.regression import MeanSquaredError

from metricsync import ByKey

ROWS, CLASSES, IGNORED = 24, 3, -1
KEYS = torch.arange(ROWS) % 2
TASKS = ("Binary", "Multiclass", "Multilabel")
NAMES = [name for name in classification.__all__ if name.startswith(TASKS)]
SETTINGS = {"num_classes": CLASSES, "num_labels": CLASSES, "num_groups": 2, "beta": 2.0}

pytestmark = pytest.mark.filterwarnings("ignore")


def make(name, **options):
    cls = getattr(classification, name)
    parameters = inspect.signature(cls.__init__).parameters
    needed = {key: SETTINGS.get(key, 0.5) for key in parameters if key in SETTINGS or key.startswith("min_")}
    return cls(**needed, **options)


def batch_for(task, *extra):
    """Scores within [0, 1] and their targets, with `extra` dimensions after the usual ones."""
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(ROWS, *[CLASSES] * (task != "Binary"), *extra, generator=generator)
    shape = scores.shape if task == "Multilabel" else (ROWS, *extra)
    return scores, torch.randint(CLASSES if task == "Multiclass" else 2, shape, generator=generator)


def with_logits():
    """Only the first row, which has the key 0, shows that these are logits."""
    scores, targets = batch_for("Binary")
    scores[0] = -2.0
    return scores, targets


def by_hand(make_metric, *batch):
    values = {}
    for key in (0, 1):
        metric = make_metric()
        metric.update(*(column[key == KEYS] for column in batch))
        values[key] = metric.compute()
    return values


def states_after(metric, *batch):
    metric.update(*batch)
    return metric.metric_state


def reads_as_logits(name, options, batch, normalised):
    """Whether torchmetrics itself normalises this batch."""
    try:
        for end in (6, 12, ROWS):  # since the counts of one batch may be equal by chance
            as_given, *rest = (column[:end] for column in batch)
            same(*(states_after(make(name, **options), x, *rest) for x in (as_given, normalised[:end])))
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("name", NAMES)
def test_every_class_reads_each_key_as_it_reads_the_whole_batch(name):
    task = next(task for task in TASKS if name.startswith(task))
    has_groups = "groups" in inspect.signature(getattr(classification, name).update).parameters
    for outlier, is_ignored, extra in [
        (None, False, ()),
        (-2.0, False, ()),
        (-2.0, True, ()),
        (3.0, False, (2,)),
    ]:
        scores, targets = batch_for(task, *extra)
        options = {"ignore_index": IGNORED} if is_ignored else {}
        if outlier:
            scores[0] = outlier
        if is_ignored:
            targets[0] = IGNORED
        batch = [scores, targets, *[torch.arange(ROWS) // 12] * has_groups]
        if extra and has_groups:
            continue
        normalised = scores.softmax(1) if task == "Multiclass" else scores.sigmoid()
        is_normalised = reads_as_logits(name, options, batch, normalised)
        sliced = ByKey(make(name, **options))
        sliced.update(KEYS, *batch)
        expected = by_hand(lambda: make(name, **options), normalised if is_normalised else scores, *batch[1:])  # noqa: B023
        same(sliced.compute(), expected)


class Flipped(BinaryAccuracy):
    def update(self, target, preds):
        super().update(target=target, preds=preds)


class Owner(Metric):
    def __init__(self):
        super().__init__()
        self.parts = [BinaryAccuracy()]

    def update(self, preds, target):
        self.parts[0](preds, target)

    def compute(self):
        return self.parts[0].compute()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda metric: MetricCollection([metric, BinaryAUROC()]),
        lambda metric: wrappers.MinMaxMetric(metric),
        lambda metric: wrappers.Running(metric, 2),
        lambda metric: 1 - metric,
        lambda metric: Owner(),
    ],
)
def test_inside_wrappers(wrap):
    sliced, (scores, targets) = ByKey(wrap(BinaryAccuracy())), with_logits()
    sliced.update(KEYS, scores, targets)
    same(sliced.compute(), by_hand(lambda: wrap(BinaryAccuracy()), scores.sigmoid(), targets))


def test_each_member_decides_on_what_it_is_given():
    (logits, targets), (probabilities, _) = with_logits(), batch_for("Binary")
    right, plain = (by_hand(BinaryAccuracy, scores, targets) for scores in (logits.sigmoid(), probabilities))
    assert right[1] != plain[1]

    outputs = ByKey(wrappers.MultioutputWrapper(BinaryAccuracy(), 2))
    values = outputs(KEYS, torch.stack([logits, probabilities], 1), torch.stack([targets] * 2, 1))
    same([values, outputs.compute()], [{key: torch.stack([right[key], plain[key]]) for key in right}] * 2)

    tasks = ByKey(wrappers.MultitaskWrapper({"a": BinaryAccuracy(), "b": BinaryAccuracy()}))
    tasks.update(KEYS, {"a": logits, "b": probabilities}, {"a": targets, "b": targets})
    same(tasks.compute(), {key: {"a": right[key], "b": plain[key]} for key in right})

    mixed = ByKey(MetricCollection({"accuracy": BinaryAccuracy(), "error": MeanSquaredError()}))
    errors = by_hand(MeanSquaredError, logits, targets)
    same(
        mixed(KEYS, preds=logits, target=targets),
        {k: {"accuracy": right[k], "error": errors[k]} for k in right},
    )

    same(ByKey(Flipped())(KEYS, targets, logits), right)
    nested = ByKey(ByKey(BinaryAccuracy()))
    nested.update(KEYS, ["all"] * ROWS, logits, targets)
    same(nested.compute(), {key: {"all": right[key]} for key in right})


def test_a_bootstrap_follows_the_whole_batch_and_draws_no_more_than_before():
    (logits, targets), values = with_logits(), []
    for scores in (logits, logits.sigmoid()):
        torch.manual_seed(0)
        values.append(ByKey(wrappers.BootStrapper(BinaryAccuracy(), 8, raw=True))(KEYS, scores, targets))
    same(*values)
    torch.manual_seed(0)
    sliced = ByKey(wrappers.BootStrapper(BinaryAccuracy(), 8))
    sliced.update(KEYS, logits, targets)
    torch.manual_seed(0)
    same(
        sliced.compute(),
        by_hand(lambda: wrappers.BootStrapper(BinaryAccuracy(), 8), logits.sigmoid(), targets),
    )


def test_an_ignored_nan_does_not_get_a_key_normalised_twice():
    (scores, targets), sliced = with_logits(), ByKey(BinaryAccuracy(ignore_index=IGNORED))
    scores[2], targets[2], targets[0] = torch.nan, IGNORED, 0
    expected = by_hand(lambda: BinaryAccuracy(ignore_index=IGNORED), scores.nan_to_num().sigmoid(), targets)
    same(sliced(KEYS, scores, targets), expected)


def test_a_group_that_one_key_lacks_in_a_batch_does_not_shift_the_others():
    (scores, targets), groups = batch_for("Binary"), torch.tensor([0, 1, 1, 0, 1, 1, 0, 0] * 3)
    sliced = ByKey(BinaryGroupStatRates(2))
    for rows in torch.arange(ROWS).split(4):
        sliced.update(KEYS[rows], scores[rows], targets[rows], groups=groups[rows])
    sliced.update([0, 1], scores[:2], targets[:2], groups[:2])
    rows = torch.arange(ROWS + 2) % ROWS
    for key, value in sliced.compute().items():
        own = rows[KEYS[rows] == key]
        same(value, BinaryGroupStatRates(2)(scores[own], targets[own], groups[own]))


class Counts(SumMetric):
    calls = 0

    def update(self, preds, target):
        Counts.calls += 1


class OneLanguage(BinaryAccuracy):
    def update(self, preds, target, languages):
        (_,) = set(languages)
        super().update(preds, target)


def test_other_members_do_not_see_the_whole_batch_and_one_that_cannot_is_refused():
    Counts.calls = 0
    ByKey(MetricCollection([BinaryAccuracy(), Counts()])).update(KEYS, *with_logits())
    assert Counts.calls == 2
    sliced = ByKey(OneLanguage())
    assert "once for each key" in refusal(RuntimeError, sliced.update, KEYS, *with_logits(), KEYS.tolist())
    assert sliced.compute() == {}
