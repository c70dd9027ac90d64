"""`python -m metricsync check` on the stand-in accelerator."""

import contextlib
import io
import os
import sys
from unittest import mock

import pytest
import standin_backend
import torch.distributed as dist
from commands import free_port
from helpers import on_ranks
from standin_backend import join
from standin_device import Runtime, needs_support

from metricsync.__main__ import main
from metricsync.comm import GroupTransport, PendingGather
from metricsync.tools import check as checks
from metricsync.tools.check import CheckedGroup, Skipped

pytestmark = needs_support


def check_as_under_torchrun(port):
    standin_backend.install()
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    dist.destroy_process_group()
    # Without LOCAL_RANK, as under srun, the rank picks the device.
    os.environ.update(RANK=rank, WORLD_SIZE=world, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with (
        mock.patch.object(sys, "argv", ["metricsync", "check"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return main(), output.getvalue()


def test_it_finds_the_accelerator_and_its_backend(ranks):
    codes, (output, *_) = zip(*ranks.run(check_as_under_torchrun, free_port(), deadline=120))
    assert codes == (0, 0), output
    assert f"2 ranks on {standin_backend.NAME}" in output and "32 passed, 0 failed, 0 skipped" in output


FAULTS = {
    checks.thread_that_never_sets_its_device: mock.patch.object(GroupTransport, "note_device"),
    checks.host_state_stays_on_the_host: mock.patch.object(
        PendingGather, "_home", lambda self: self.channel.transport.accelerator()
    ),
    checks.few_copies_for_a_collection: mock.patch.multiple(
        "metricsync.wire", move_small_ones=lambda pieces, device: pieces, _JOINABLE=()
    ),
    checks.no_all_to_all_for_a_modest_state: mock.patch(
        "metricsync.comm.collectives._ACCELERATOR_ALL_TO_ALL_BYTES", 0
    ),
    checks.out_of_memory_fails_every_rank: mock.patch("metricsync.comm.messages._check_room_on"),
    checks.buffers_wait_for_their_stream: mock.patch("metricsync.comm.collectives.wait_for_stream"),
}


def run_with_its_fault(check):
    job = CheckedGroup(*join())
    try:
        with FAULTS[check]:
            check(job)
    except Exception as error:
        job.group.close()  # a peer may be waiting in a collective
        return str(error)


@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        (checks.host_state_stays_on_the_host, "MiB of the device"),
        (checks.few_copies_for_a_collection, "made 20 copies to the host"),
        (checks.no_all_to_all_for_a_modest_state, "took an all-to-all"),
        (checks.out_of_memory_fails_every_rank, "did not hear that rank 1"),
        (checks.buffers_wait_for_their_stream, "reused while it was being sent"),
        (checks.thread_that_never_sets_its_device, "got a tensor on standin:0"),
    ],
)
def test_each_check_notices_its_fault(ranks, check, complaint):
    errors = ranks.run(run_with_its_fault, check)
    assert any(complaint in str(error) for error in errors), errors


@on_ranks()
def test_what_cannot_be_measured_is_skipped():
    job = CheckedGroup(*join("gloo"))
    with pytest.raises(Skipped, match="collectives run on the host"):
        checks.buffers_wait_for_their_stream(job)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Skipped, match="peak memory"):
        patch.delattr(Runtime, "max_memory_allocated")
        checks.host_state_stays_on_the_host(job)
