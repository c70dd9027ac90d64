"""Runs the code of docs/frameworks.md as torchrun would, and compares it with one process."""

import os
import re
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from commands import ROOT, free_port
from helpers import rank, same, world

import metricsync

SECTIONS = re.findall(
    r"^## ([^\n]+).*?```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.S | re.M
)
(_, TASK), *RECIPES = SECTIONS
NEEDS = {"Lightning": "lightning", "Fabric": "lightning", "Accelerate": "accelerate"}
pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="the recipes' model needs transformers")


def run_recipe(code, port, folder):
    place = {"RANK": rank(), "LOCAL_RANK": rank(), "WORLD_SIZE": world(), "LOCAL_WORLD_SIZE": world()}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(value) for name, value in place.items()})
    dist.destroy_process_group()  # the recipe makes its own
    names, start = {"__name__": "recipe"}, os.getcwd()
    os.chdir(folder)
    try:
        exec(TASK, names)
        batch = torch.utils.data.default_collate(names["dataset"])
        with torch.no_grad():
            scores = names["model"](batch["input_ids"]).logits.softmax(dim=1)[:, 1]
        expected = names["metrics"].clone()(scores, batch["labels"])
        assert expected["counts"][:4].sum() == 101
        exec(code, names)
        same(names["values"], expected, check_device=False)
        if "accelerator" in names:
            checkpoint_through_accelerate(names["accelerator"], names["metrics"], expected)
            generate_through_accelerate(names["accelerator"], names["dataset"])
    finally:
        os.chdir(start)
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)


def checkpoint_through_accelerate(accelerator, metrics, expected):
    accelerator.register_for_checkpointing(metricsync.Resumable(metrics))
    accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    metrics.reset()
    accelerator.load_state("saved")
    same(metrics.compute(), expected, check_device=False)


def generate_through_accelerate(accelerator, dataset):
    """A batch ends when its longest answer does, so the batches of tokens differ in width."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5, **ends)
    writer = GPT2LMHeadModel(config).eval().to(accelerator.device)

    def generate(batch):
        prompts = batch["input_ids"].to(accelerator.device)
        tokens = writer.generate(prompts, max_new_tokens=8, do_sample=False)[:, prompts.shape[1] :]
        return {"tokens": tokens, "text": [str([token for token in row if token]) for row in tokens.tolist()]}

    loader = accelerator.prepare(torch.utils.data.DataLoader(dataset, batch_size=11))
    answers = metricsync.predict(generate, loader, pad_value=0)
    whole = generate(torch.utils.data.default_collate(dataset))
    assert answers["text"] == whole["text"] and (whole["tokens"][:, -1] == 0).any()
    same(answers["tokens"], whole["tokens"], check_device=False)


def test_the_page_has_every_recipe():
    titles = ["DDP", "FSDP", "Lightning", "Fabric", "Accelerate", "The Hugging Face Trainer"]
    assert [title for title, _ in RECIPES] == titles


@pytest.mark.parametrize(("title", "code"), RECIPES, ids=[title for title, _ in RECIPES])
def test_a_recipe_gives_the_values_of_one_process(ranks, tmp_path, title, code):
    if not find_spec(NEEDS.get(title, "torch")) or (title == "FSDP" and torch.__version__ < "2.6"):
        pytest.skip(f"{title} is not installed, or too old")
    if 0 < torch.cuda.device_count() < 3:
        pytest.skip("the recipes take one GPU for each rank")
    ranks.run(run_recipe, code, free_port(), tmp_path, world=3, deadline=180)
