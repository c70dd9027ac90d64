import multiprocessing.forkserver
import os
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# What a rank imports for itself costs it time twice: once to import, and again in each search of the heap.
# The fork server skips those that are not installed.
PRELOADED = [
    "metricsync.testing",
    "metricsync.lightning",
    "torch._dynamo",
    "torch._functorch.compilers",
    "torch.distributed.checkpoint",
    "lightning.pytorch",
    "pytorch_lightning",
    "accelerate",
    "transformers.trainer_seq2seq",
    "transformers.models.bert.modeling_bert",
    "sklearn.metrics",
    "hypothesis.strategies",
]


@pytest.fixture(scope="session")
def ranks():
    """Ranks fork from a server that has done the slow imports, so replacing a dead one costs little."""
    from metricsync.testing import RankPool  # here, to spare pytest-xdist's controller the import of torch

    multiprocessing.set_forkserver_preload(PRELOADED)
    # torch looks up a name for each connection to a store, which stalls for seconds if the query is dropped.
    with mock.patch.dict(os.environ, RES_OPTIONS="attempts:0"):
        multiprocessing.forkserver.ensure_running()
    with RankPool("forkserver") as pool:
        yield pool
