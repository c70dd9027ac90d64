"""Which frames of the stack are the user's."""

import pytest
import torch

from metricsync.callsite import find_call_site, find_call_stack


def where(*_):
    return find_call_site().frames, find_call_stack().frames.split()


def check_only_these_frames_are_added(found, direct):
    assert [frame.split(":")[0] for frame in found[0]] == [frame.split(":")[0] for frame in direct[0]]
    assert len(found[1]) == len(direct[1])


def test_accelerates_frames_are_not_the_users():
    recursively_apply = pytest.importorskip("accelerate.utils").recursively_apply
    check_only_these_frames_are_added(recursively_apply(where, torch.ones(1)), where())


def test_transformers_frames_are_not_the_users():
    deprecate_kwarg = pytest.importorskip("transformers.utils.deprecation").deprecate_kwarg
    check_only_these_frames_are_added(deprecate_kwarg("old", version="99")(where)(), where())
