"""Runs the code of docs/recipes.md as torchrun would, and compares it with one process."""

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
    r"^## ([^\n]+).*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S | re.M
)
(_, TASK), *RECIPES = SECTIONS
NEEDS = {"Lightning": "lightning", "Fabric": "lightning", "Accelerate": "accelerate"}
NEEDS["Generating text"] = "accelerate"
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
            expected = (
                names["metrics"].clone().cpu()(names["scores_of"](names["model"], batch), batch["labels"])
            )
            scores = names["scores_of"](names["model"], batch)
        exec(code, names)
        if "generate" in names:
            whole = names["generate"]({"input_ids": batch["input_ids"].to(names["device"])})
            assert names["answers"]["text"] == whole["text"] and len(set(map(len, whole["text"]))) > 1
            same(names["answers"]["tokens"], whole["tokens"], check_device=False)
        elif "score" in names:
            same(names["scores"], scores if place["RANK"] == 0 else None)
        else:
            same(names["values"], expected, check_device=False)
        assert expected["counts"][:4].sum() == 101
        if "accelerator" in names and "values" in names:
            checkpoint_through_accelerate(names["accelerator"], names["metrics"], expected)
        if "TrainingArguments" in names:
            steps = metricsync.lockstep(names["trainer"].get_eval_dataloader())
            counts = [len(batch["labels"]) for batch, real in steps if real]
            assert sum(metricsync.all_gather(sum(counts))) == 101
    finally:
        os.chdir(start)
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)


def checkpoint_through_accelerate(accelerator, metrics, expected):
    accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    metrics.reset()
    accelerator.load_state("saved")
    same(metrics.compute(), expected, check_device=False)


def test_the_page_has_every_recipe():
    titles = ["Plain DDP", "FSDP", "Lightning", "Fabric", "Accelerate", "The Hugging Face Trainer"]
    assert [title for title, _ in RECIPES] == [*titles, "Predictions in order", "Generating text"]


@pytest.mark.parametrize(("title", "code"), RECIPES, ids=[title for title, _ in RECIPES])
def test_a_recipe_gives_the_values_of_one_process(ranks, tmp_path, title, code):
    if not find_spec(NEEDS.get(title, "torch")) or (title == "FSDP" and torch.__version__ < "2.6"):
        pytest.skip(f"{title} is not installed, or too old")
    if 0 < torch.cuda.device_count() < 3:
        pytest.skip("the recipes take one GPU for each rank")
    ranks.run(run_recipe, code, free_port(), tmp_path, world=3, deadline=180)
