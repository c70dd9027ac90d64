import pytest

from metricsync.matching import History, SyncHistory, find_epoch_conflict


def after(*events):
    history, updates = SyncHistory(), 0
    for event in events:
        if event == "update":
            updates += 1
        elif event == "exchange":
            history.note_exchange(updates, idle=not updates, any_rank_had_data=True)
        elif event == "reset":
            history.note_reset(updates)
            updates = 0
        elif event == "forward":
            history.note_reset(updates)
            history.forget_latest_reset()
        else:
            history.note_failure(updates, on_every_rank=event == "refusal")
    return history, updates


def conflict(*stories):
    return find_epoch_conflict(
        [(rank, after(*story.split())[0].summary()) for rank, story in enumerate(stories)]
    )


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("update exchange update", "update exchange reset", "reset on rank 1 but not on rank 0"),
        ("update timeout reset update", "update", "different epochs"),
        (
            "update exchange reset update exchange reset",
            "update exchange reset update timeout",
            "different epochs",
        ),
        ("reset timeout reset", "reset", "different epochs"),
        ("update timeout reset update reset", "update reset", "different epochs"),
    ],
)
def test_ranks_in_different_epochs_conflict(first, second, words):
    assert words in conflict(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("update exchange reset", "update exchange reset reset"),
        ("exchange", "update exchange reset"),  # the first has no old data to mix in
        ("update exchange forward", "update exchange update"),
        ("update refusal reset update", "update refusal"),  # both know of it
        ("update exchange reset update exchange reset", "update exchange reset update timeout reset"),
        ("update timeout reset reset", "update reset"),
        ("update timeout exchange reset update reset", "update exchange reset"),
    ],
)
def test_ranks_in_one_epoch_do_not(first, second):
    assert conflict(first, second) is None


def test_a_reset_before_the_first_exchange_is_no_reset_since_one():
    assert after("update", "reset")[0].summary() == History(resets=1)


@pytest.mark.parametrize(
    ("story", "expected"),
    [("", False), ("update", True), ("update exchange", False), ("update exchange reset update", True)],
)
def test_new_data(story, expected):
    history, updates = after(*story.split())
    assert history.has_new_data(updates) is expected


def test_a_failure_is_fresh_until_the_metric_changes():
    history, updates = after("update", "timeout")
    assert history.has_just_failed(updates) and not history.has_just_failed(updates + 1)
