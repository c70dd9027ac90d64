"""The decision is a pure function of the ranks' requests and answers."""

import pytest

from metricsync import OrderError
from metricsync.matching import Origin, Purpose, decision
from metricsync.matching.decision import (
    Answer,
    Availability,
    Decision,
    MetricRef,
    RankRequest,
    check_purposes,
    contested,
)
from metricsync.matching.identity import ContainerKey, KeptUnder

READY, UNKNOWN, UNFINISHED = Availability.READY, Availability.UNKNOWN, Availability.UNFINISHED


def ref(key, **changes):
    plain = MetricRef(key, key, Origin(frames=(key,)), (), "Sum", 0, None, 1, "total (sum)", 1, True, "")
    return plain._replace(**changes)


def decide(asked, answers):
    """Each rank's copy of a metric is the one with the same key, and so are the `copies` of the result."""
    numbered = [
        list(dict.fromkeys([*(one.key for one in request.metrics), *answered]))
        for request, answered in zip(asked, answers)
    ]
    answers = [
        {key: Answer(word, None if word is UNKNOWN else keys.index(key)) for key, word in answered.items()}
        for keys, answered in zip(numbered, answers)
    ]
    copies, dst = decision.decide(asked, answers)
    return Decision([[keys[number] for number in numbers] for keys, numbers in zip(numbered, copies)], dst)


def requests(*wanted, purpose=Purpose.TOTAL, dst=None):
    return [
        RankRequest(
            rank, purpose, f"request {rank}", dst, [ref(r) if isinstance(r, str) else r for r in refs]
        )
        for rank, refs in enumerate(wanted)
    ]


def strangers(first, second):
    """Two ranks, neither of which knows the other's metric."""
    return requests([first], [second]), [{"a": READY, "b": UNKNOWN}, {"a": UNKNOWN, "b": READY}]


def test_swapped_requests_are_both_served_and_a_loan_goes_to_every_rank():
    assert decide(requests("a", "b", dst=0), [{"a": READY, "b": READY}] * 2) == Decision(
        [["a", "b"]] * 2, None
    )


def test_dst_holds_only_if_nothing_is_lent_and_all_ranks_name_it():
    asked, answers = requests("ab", "ba", dst=1), [{"a": READY, "b": READY}] * 2
    assert decide(asked, answers).dst == 1
    assert decide([asked[0], asked[1]._replace(dst=0)], answers).dst is None


def test_a_request_that_cannot_be_served_yet_is_left_out():
    answers = [{"a": READY, "b": READY}, {"a": UNFINISHED, "b": READY}]
    assert decide(requests("a", "b"), answers).copies == [["b"], ["b"]]
    answers[0]["b"] = UNFINISHED
    with pytest.raises(OrderError, match="rank 1: has updated it less often"):
        decide(requests("a", "b"), answers)


@pytest.mark.parametrize("answer", [UNKNOWN, Availability.AMBIGUOUS])
def test_doubt_about_any_metric_refuses_every_request(answer):
    with pytest.raises(OrderError, match="name="):
        decide(requests("a", "b"), [{"a": READY, "b": READY}, {"a": answer, "b": READY}])


def test_only_metrics_at_different_positions_or_ordinals_are_contested():
    assert [one.key for one in contested(requests("ab", "ac"))] == ["b", "c"]
    named = ref("a", origin=Origin("a"))
    assert len(contested(requests([named], [named._replace(ordinal=1)]))) == 2


def test_strangers_pair_by_call_order():
    assert decide(*strangers(ref("a"), ref("b"))).copies == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("cls", "xy"),
        ("layout", "xy"),
        ("origin", [Origin("x"), Origin("y")]),
        ("path", [("3",), ("7",)]),
        ("kept_under", [KeptUnder((ContainerKey("one dict", 2, key),)) for key in "xy"]),
        ("kept_under", [KeptUnder((ContainerKey(f"with {key}", 2, key),)) for key in "xy"]),
        ("dict_key", "xy"),
    ],
)
def test_strangers_that_differ_do_not_pair(field, values):
    with pytest.raises(OrderError):
        decide(*strangers(ref("a", **{field: values[0]}), ref("b", **{field: values[1]})))


def test_strangers_do_not_pair_beside_a_doubt_or_in_unequal_numbers_or_positions():
    doubt = [{"a": READY, "b": UNKNOWN, "c": Availability.AMBIGUOUS}, {"a": UNKNOWN, "b": READY}]
    unequal = [{"a": READY, "b": UNKNOWN, "c": READY}, {"a": UNKNOWN, "b": READY, "c": UNKNOWN}]
    crossed = [{key: READY if key in own else UNKNOWN for key in "abcd"} for own in ("ab", "ba", "cd")]
    for case in (
        (requests("ac", "bc"), doubt),
        (requests("ac", "b"), unequal),
        (requests("ab", "ba", "cd"), crossed),
    ):
        with pytest.raises(OrderError):
            decide(*case)


def test_dict_keys_decide_between_look_alikes_but_must_be_the_same():
    first = [ref("a", dict_key="x"), ref("b", dict_key="y")]
    assert decide(requests(first, [ref("b", dict_key="x"), ref("a", dict_key="y")]), [{}, {}]).copies == [
        ["a", "b"],
        ["b", "a"],
    ]
    with pytest.raises(OrderError, match="same keys"):
        decide(requests(first[:1], [ref("a", dict_key="z")]), [{}, {}])


def test_one_metric_under_two_keys_is_sent_once_and_none_merges_with_two():
    first, second, third = (Answer(READY, number) for number in range(3))
    asked = requests("a", "b", "c")
    answers = [{"a": first, "b": first, "c": second}] * 2 + [{"a": second, "b": second, "c": first}]
    assert decision.decide(asked, answers).copies == [[0, 1], [0, 1], [1, 0]]
    answers[2]["b"] = third
    with pytest.raises(OrderError, match="name="):
        decision.decide(asked, answers)


def test_a_step_is_never_lent():
    with pytest.raises(OrderError, match="same order"):
        decide(requests("a", "b", purpose=Purpose.STEP), [{"a": READY, "b": READY}] * 2)


@pytest.mark.parametrize(("other", "words"), [(Purpose.STEP, "never merged"), (Purpose.GATHER, "call order")])
def test_purposes_do_not_mix(other, words):
    total, second = requests("a", "a")
    check_purposes([total, second])
    with pytest.raises(OrderError, match=words):
        check_purposes([total, second._replace(purpose=other)])
