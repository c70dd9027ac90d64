"""`metricsync.transformers.attach`. Most tests compare three attached ranks with a plain Trainer on one."""

import json
import os
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from helpers import alone, rank, refusal, same, warned, world
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall, BinaryStatScores
from torchmetrics.text import Perplexity
from torchmetrics.wrappers import BootStrapper

import metricsync
from metricsync.compat import transformers_names
from metricsync.testing import RankPool

transformers = pytest.importorskip("transformers")
from transformers import (  # noqa: E402
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from metricsync.transformers import attach  # noqa: E402

BY_LENGTH = {"group_by_length": True}
if hasattr(TrainingArguments, "train_sampling_strategy"):
    BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    """A Trainer leaves state behind, so it gets its own ranks from the server that `ranks` starts."""
    folder = tmp_path_factory.mktemp("trainer")
    with RankPool("forkserver") as pool:
        yield lambda function, *args, world=3: pool.run(as_launched, folder, function, args, world=world)


def as_launched(folder, function, args):
    place = {"RANK": rank(), "LOCAL_RANK": rank(), "WORLD_SIZE": world(), "LOCAL_WORLD_SIZE": world()}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.chdir(folder)
    metricsync.configure(timeout=30)
    return function(*args)


def plain(trainer):
    return trainer


def same_as_one_process(run, function, *args, worlds=(3,)):
    [wanted] = run(function, plain, *args, world=1)
    for size in worlds:
        for got in run(function, attach, *args, world=size):
            same(got, wanted, rtol=1e-4, atol=1e-5)
    return wanted


def arguments(cls=TrainingArguments, **options):
    usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "per_device_eval_batch_size": 4}
    return cls("output", **usual | options, ddp_backend="gloo" if world() > 1 else None)


def classifier():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return BertForSequenceClassification(BertConfig(num_hidden_layers=1, initializer_range=0.5, **sizes))


def language_model():
    torch.manual_seed(0)
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0, **ends)
    return GPT2LMHeadModel(config)


def sentences(size):
    rows = torch.randint(1, 32, (size, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": index % 2} for index, row in enumerate(rows)]


def texts(size):
    """Their lengths differ, and so do the widths of their batches."""
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(2, 12, (size,), generator=generator).tolist()
    rows = [torch.randint(2, 32, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": row} for row in rows]


def pad(samples):
    def column(name, value):
        return torch.nn.utils.rnn.pad_sequence([sample[name] for sample in samples], True, value)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


def writer(cls=Trainer, options=None, **parts):
    return cls(language_model(), arguments(**options or {}), data_collator=pad, **parts)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def untimed(logged):
    return {key: value for key, value in logged.items() if not key.endswith(("time", "second"))}


def as_batch(gathered):
    return torch.as_tensor(gathered.predictions).softmax(1)[:, 1], torch.as_tensor(gathered.label_ids)


def evaluate_and_predict(prepare, size, is_stream, options):
    seen = []

    def compute_metrics(gathered):
        seen.append([gathered.predictions, gathered.label_ids, gathered.inputs, gathered.losses])
        return {"parts": len(gathered.label_ids)}

    options = options | {"include_for_metrics": ["inputs", "loss"]}
    parts = {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    trainer = prepare(writer(options=options, compute_metrics=compute_metrics, **parts))
    data = Stream(texts(size)) if is_stream else texts(size)
    logged, predicted = trainer.evaluate(data), trainer.predict(data)
    return untimed(logged), untimed(predicted.metrics), predicted.predictions, predicted.label_ids, seen


@pytest.mark.parametrize(
    ("size", "is_stream", "options"),
    [
        (2, False, {}),
        (17, False, {"eval_accumulation_steps": 2, "disable_tqdm": False}),
        (22, False, {"eval_do_concat_batches": False, "accelerator_config": {"even_batches": False}}),
        (2, True, {}),
        (17, True, {"disable_tqdm": False}),
        (20, True, {"accelerator_config": {"dispatch_batches": False}}),
    ],
)
def test_everything_that_the_trainer_collects_is_that_of_one_process(run, size, is_stream, options):
    same_as_one_process(run, evaluate_and_predict, size, is_stream, options)


def test_one_rank_keeps_its_values(run):
    same_as_one_process(run, evaluate_and_predict, 9, False, {}, worlds=(1,))


def peek_at_a_stream_of_several_files(prepare):
    import datasets

    class Peeking(Trainer):
        def evaluation_loop(self, dataloader, *args, **kwargs):
            next(iter(dataloader))
            return super().evaluation_loop(dataloader, *args, **kwargs)

    rows = [{name: row.tolist() for name, row in sample.items()} for sample in texts(17)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3).with_format("torch")
    predicted = prepare(writer(Peeking)).predict(stream)
    return predicted.label_ids, predicted.metrics["test_loss"]


def test_a_stream_of_several_files_keeps_its_order_after_a_peek(run):
    pytest.importorskip("datasets")
    same_as_one_process(run, peek_at_a_stream_of_several_files)


def predict_labels(prepare, options):
    seen = []
    parts = {"compute_metrics": lambda gathered: seen.append(gathered.label_ids) or {}}
    trainer = prepare(writer(options=options, **parts))
    labels = trainer.predict(texts(17)).label_ids
    assert all(getattr(trainer.args, name) == value for name, value in options.items())
    return labels, seen


@pytest.mark.parametrize("options", [BY_LENGTH, {"dataloader_drop_last": True}])
def test_settings_for_training_neither_reorder_nor_drop_samples(run, options):
    wanted = pad(texts(17))["labels"].numpy()
    same(run(predict_labels, attach, options), [(wanted, [wanted])] * 3)


def generate(prepare):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=32, decoder_start_token_id=0, **sizes))
    options = arguments(Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=5)
    parts = {"data_collator": pad, "compute_metrics": lambda gathered: {"rows": len(gathered.predictions)}}
    trainer = prepare(Seq2SeqTrainer(model, options, **parts))
    return untimed(trainer.evaluate(texts(16))), trainer.predict(texts(13), max_length=4)[:2]


def test_generated_text_is_that_of_one_process(run):
    assert same_as_one_process(run, generate)[0]["eval_rows"] == 16


def update_inside_compute_metrics(prepare):
    grouped = MetricCollection([BinaryPrecision(), BinaryRecall()])
    kept = {"plain": BinaryStatScores(), "bound": metricsync.wrap(BinaryStatScores()), "grouped": grouped}
    kept["both"] = metricsync.wrap(MetricCollection({"a": BinaryStatScores(), "b": BinaryStatScores()}))
    unread = MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryStatScores()])
    emptied, attributes, values = SumMetric(), set(vars(Metric)), []

    def compute_metrics(gathered):
        scalars, called, resampled = metricsync.Scalars(), BinaryStatScores(), BootStrapper(BinaryAUROC(), 2)
        scalars.update({"rows": len(gathered.label_ids)}, reduce="sum")
        called(*as_batch(gathered))
        bars, sliced = metricsync.ErrorBars(SumMetric()), metricsync.ByKey(SumMetric())
        bars.update(torch.arange(100.0), ids=torch.arange(100))
        sliced.update(gathered.label_ids.tolist(), as_batch(gathered)[0])
        values.append([bars.compute().value, sliced.compute()])
        torch.manual_seed(rank())
        resampled.update(*as_batch(gathered))
        resampled.compute()
        emptied.update(1)
        emptied.reset()
        for metric in (unread, *kept.values()):
            metric.reset()
            metric.update(*as_batch(gathered))
        values.append([metric.compute() for metric in (scalars, called, *kept.values())])
        values.append([metricsync.compute(kept), metricsync.async_compute(kept["bound"]).result()])
        return {}

    trainer = prepare(Trainer(classifier(), arguments(), compute_metrics=compute_metrics))
    trainer.evaluate({"first": sentences(13), "second": sentences(9)})
    assert trainer.compute_metrics is compute_metrics
    assert set(vars(Metric)) == attributes
    assert b"metricsync" not in pickle.dumps(unread)
    values.append([kept["plain"].compute(), kept["bound"].compute(), unread.compute()])
    emptied.update(1)
    assert emptied.compute() == world()
    for name in ("plain", "bound"):  # they sync again
        kept[name].reset()
        kept[name](torch.ones(1), torch.ones(1).long())
        assert kept[name].compute()[0] == world()
    return values


def test_metrics_that_compute_metrics_updates_do_not_sync(run):
    same_as_one_process(run, update_inside_compute_metrics)


def evaluate_batch_by_batch(prepare, is_stream):
    calls, tokens = [], SumMetric()

    def compute_metrics(gathered, compute_result):
        calls.append([gathered.predictions, dict(gathered.inputs), gathered.losses, compute_result])
        tokens.update((gathered.label_ids != -100).sum())
        return {"tokens": tokens.compute().item()} if compute_result else None

    options = {"batch_eval_metrics": True, "include_for_metrics": ["inputs", "loss"]}
    trainer = prepare(writer(options=options, compute_metrics=compute_metrics))
    return untimed(trainer.evaluate(Stream(texts(17)) if is_stream else texts(17))), calls


@pytest.mark.parametrize("is_stream", [False, True])
def test_batch_eval_metrics_gets_the_batches_of_one_process(run, is_stream):
    same_as_one_process(run, evaluate_batch_by_batch, is_stream)


def shard_inside_compute_metrics(by_hand):
    def compute_metrics(gathered):
        scores, labels = as_batch(gathered)
        own = slice(rank(), None, world()) if by_hand else list(metricsync.ShardSampler(labels))
        metric = metricsync.wrap(BinaryAUROC())
        metric.update(scores[own], labels[own])
        return {"auroc": metric.compute()}

    trainer = attach(Trainer(classifier(), arguments(), compute_metrics=compute_metrics))
    return refusal(metricsync.MismatchError, trainer.evaluate, sentences(12))


@pytest.mark.parametrize(("by_hand", "cause"), [(False, "ShardSampler"), (True, "BinaryAUROC.preds")])
def test_a_compute_metrics_that_shards_the_rows_is_refused(run, by_hand, cause):
    [message] = set(run(shard_inside_compute_metrics, by_hand, world=2))
    assert cause in message
    assert "all the rows" in message


def record_in_compute_loss(prepare):
    bound, unbound, called, gathered = metricsync.Scalars(), SumMetric(), SumMetric(), []
    grouped = MetricCollection({"a": MeanMetric(), "b": MeanMetric()})
    sliced = metricsync.ByKey(MeanMetric())

    class Recording(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            totals = inputs["input_ids"].sum(1)
            bound.update({"total": totals}, reduce="sum")
            unbound.update(totals)
            called(totals)
            grouped.update(totals)
            sliced.update(["odd" if total % 2 else "even" for total in totals], totals)
            gathered.append(self.accelerator.gather_for_metrics(totals))
            assert self.accelerator.gather_for_metrics(totals.sum()).sum() == gathered[-1].sum()
            assert len(self.accelerator.gather(totals)) >= len(gathered[-1])
            return super().compute_loss(model, inputs, *args, **kwargs)

    def compute_metrics(_):
        values = bound.compute() | grouped.compute() | sliced.compute()
        return values | {"plain": unbound.compute(), "called": called.compute()}

    logged = prepare(writer(Recording, compute_metrics=compute_metrics)).evaluate(texts(17))
    return untimed(logged), torch.cat(gathered)[:17], world() == 1 or sum(map(len, gathered)) == 17


def test_what_compute_loss_updates_or_gathers_leaves_out_the_padding(run):
    same_as_one_process(run, record_in_compute_loss)


def compute_metrics_after_the_loop(prepare):
    class Answering(Trainer):
        def evaluate(self, data):
            compute_metrics, self.compute_metrics = self.compute_metrics, None
            output = self.evaluation_loop(self.get_eval_dataloader(data), description="Evaluation")
            self.compute_metrics = compute_metrics
            return self.compute_metrics(output), output.num_samples

    def compute_metrics(output):
        metric = BinaryStatScores()
        metric.update(*as_batch(output))
        return metric.compute()

    trainer = Answering(classifier(), arguments(), compute_metrics=compute_metrics)
    return prepare(trainer).evaluate(sentences(13))


def test_a_subclass_may_call_compute_metrics_after_the_loop(run):
    same_as_one_process(run, compute_metrics_after_the_loop)


def update_perplexity(metrics, inputs, logits, labels):
    metrics.update(logits[:, :-1], labels[:, 1:])


@torch.no_grad()
def perplexity_of(samples):
    metric, model = alone(Perplexity, ignore_index=-100), language_model().eval()
    for batch in DataLoader(samples, 4, collate_fn=pad):
        update_perplexity(metric, batch, model(batch["input_ids"]).logits, batch["labels"])
    return metric.compute().item()


def update_on_own_rows():
    seen, most = [], []

    def update(metrics, inputs, logits, labels):
        most.append(sum(earlier() is not None for earlier in seen))
        seen.append(weakref.ref(logits))
        update_perplexity(metrics["ppl"], inputs, logits, labels)
        metrics["rows"].update(len(inputs["labels"]))

    metrics = {"ppl": Perplexity(ignore_index=-100), "rows": SumMetric()}
    trainer = attach(attach(writer(options={"prediction_loss_only": True}), metrics, update))
    logged = trainer.evaluate({"long": texts(21), "short": texts(2), "stream": Stream(texts(17))})
    assert set(most) == {0}, "earlier logits were kept"
    for name, size in {"long": 21, "short": 2, "stream": 17}.items():
        same(logged[f"eval_{name}_ppl"], perplexity_of(texts(size)), rtol=1e-4, atol=0)
        assert logged[f"eval_{name}_rows"] == size
    assert trainer.state.log_history[0]["eval_long_rows"] == 21
    trainer.args.prediction_loss_only = False
    predicted = trainer.predict(texts(5))
    assert predicted.metrics["test_rows"] == len(predicted.predictions) == 5
    return len(seen)


def test_attached_metrics_see_each_batch_on_one_rank_and_keep_no_logits(run):
    assert sum(run(update_on_own_rows)) == 6 + 1 + 5 + 2


def log_values_that_are_not_scalars():
    def update(metrics, inputs, logits, labels):
        metrics["stats"].update(logits.softmax(1)[:, 1], labels)
        metrics["named"].update({"rows": len(labels)}, reduce="sum")
        metrics["long"].update(torch.ones(101))
        metrics["mean"].update(inputs["input_ids"].flatten(), ids=inputs["input_ids"].flatten())

    metrics = {"stats": BinaryStatScores(), "named": metricsync.Scalars(), "long": CatMetric()}
    metrics["mean"] = metricsync.ErrorBars(MeanMetric())
    trainer = attach(Trainer(classifier(), arguments()), metrics, update)
    with warned() as warnings:
        logged = untimed(trainer.evaluate(sentences(13)))
    assert any("'long'" in text and "not logged" in text for text in warnings)
    assert [logged.pop(f"eval_stats_{index}") for index in range(5)] == metrics["stats"].compute().tolist()
    mean = metrics["mean"].compute()
    assert (logged.pop("eval_mean"), logged.pop("eval_mean_stderr")) == (mean.value, mean.stderr)
    assert logged.keys() - {"epoch"} == {"eval_loss", "eval_named_rows"}
    assert len(metrics["long"].compute()) == 4 * 101
    trainer.log_metrics("eval", logged)
    json.dumps(trainer.state.log_history)

    attach(trainer, SumMetric(), lambda metric, inputs, logits, labels: metric.update(len(labels)))
    assert trainer.evaluate(sentences(13))["eval_SumMetric"] == 13
    assert "test_SumMetric" not in trainer.predict([{"input_ids": torch.ones(3).long()}]).metrics
    attach(trainer, {"loss": SumMetric()}, lambda metrics, *_: metrics["loss"].update(1))
    assert "'eval_loss'" in refusal(ValueError, trainer.evaluate, sentences(13))


def test_values_are_logged_as_named_numbers(run):
    run(log_values_that_are_not_scalars, world=1)


def fail_on_one_rank():
    def update(metric, inputs, logits, labels):
        if rank() == 1 and failing:
            raise KeyError("no such column")
        metric.update(len(labels))

    trainer, failing = attach(writer(), SumMetric(), update), True
    before = set(vars(trainer.accelerator))
    message = refusal((KeyError, metricsync.StateError), trainer.evaluate, texts(18))
    assert set(vars(trainer.accelerator)) == before
    failing = False
    assert trainer.evaluate(texts(18))["eval_SumMetric"] == 18
    return message


def test_an_error_in_update_is_raised_on_every_rank(run):
    assert all("no such column" in message for message in run(fail_on_one_rank, world=2))


class CountsSteps(TrainerCallback):
    steps = 0

    def on_prediction_step(self, *_, **__):
        self.steps += 1

    def on_evaluate(self, *_, eval_dataloader, **__):
        assert isinstance(eval_dataloader, DataLoader)
        assert self.steps == len(eval_dataloader)
        self.steps = 0


def train(is_attached):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "max_steps": 2}
    options |= {"learning_rate": 0.01, "metric_for_best_model": "Perplexity" if is_attached else "loss"}
    trainer = writer(options=options, train_dataset=texts(64), eval_dataset=texts(17))
    trainer.add_callback(CountsSteps)
    if is_attached:
        attach(trainer, Perplexity(ignore_index=-100), update_perplexity)
    loss = trainer.train().training_loss
    dist.barrier()
    for name in ("training_args.bin", "trainer_state.json"):
        with open(f"output/checkpoint-2/{name}", "rb") as file:
            assert b"metricsync" not in file.read()
    if is_attached:
        assert trainer.state.best_metric in [
            line.get("eval_Perplexity") for line in trainer.state.log_history
        ]
    return loss, [parameter.detach() for parameter in trainer.model.parameters()]


def test_training_is_unchanged_and_a_metric_picks_the_best_checkpoint(run):
    same(run(train, True, world=2), run(train, False, world=2), rtol=0, atol=0)


def pickle_the_trainer():
    trainer = attach(writer(), Perplexity(ignore_index=-100), update_perplexity)
    trainer.evaluate(texts(5))
    assert b"metricsync" not in pickle.dumps(trainer)
    assert "eval_Perplexity" not in pickle.loads(pickle.dumps(trainer)).evaluate(texts(5))


def test_a_pickled_trainer_has_no_trace(run):
    run(pickle_the_trainer, world=1)


def evaluate_sharded_model(prepare):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    trainer = writer()
    if world() > 1:
        mesh = init_device_mesh("cpu", (world(),))
        for module in (trainer.model.transformer.h[0], trainer.model):
            fully_shard(module, mesh=mesh)
    return prepare(trainer).evaluate(texts(17))["eval_loss"]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP does not run on the CPU yet")
def test_fsdp_with_a_rank_that_has_a_batch_fewer(run):
    same_as_one_process(run, evaluate_sharded_model)


def give_bad_arguments():
    trainer = writer()
    assert "Trainer" in refusal(TypeError, attach, trainer.model)
    assert "both" in refusal(TypeError, attach, trainer, SumMetric())
    assert "both" in refusal(TypeError, attach, trainer, update=print)
    assert "dict" in refusal(TypeError, attach, trainer, [SumMetric()], print)
    trainer.model._tp_size = 2
    assert "parallelism" in refusal(ValueError, attach, trainer)
    assert "evaluate" not in vars(trainer)

    class OwnLoop(Trainer):
        def evaluation_loop(self, dataloader, **_):
            return transformers.trainer_utils.EvalLoopOutput(None, None, {}, len(list(dataloader)))

    assert "prediction_step" in refusal(TypeError, attach(writer(OwnLoop)).evaluate, texts(5))
    assert attach(writer()).evaluate([]).keys().isdisjoint({"eval_loss"})


def test_what_cannot_work_is_refused(run):
    run(give_bad_arguments, world=1)


def test_every_way_to_give_a_metric_data_is_noticed_and_nothing_else():
    metric, collection, noticed = SumMetric(), MetricCollection({"a": SumMetric()}), []
    update = metric.update
    with transformers_names.watching_updates(lambda module: noticed.append(id(module))):
        for call, module in [(update, metric), (metric, metric), (collection.update, collection)]:
            call(1)
            assert noticed[0] == id(module)
            noticed.clear()
        metric.compute(), metric.reset(), metric.clone(), collection.compute()
    metric.update(1)
    assert not noticed
