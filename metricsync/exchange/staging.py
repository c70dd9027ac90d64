"""The sending half of an exchange: turns captured states into this rank's message.

The message has one `Payload` for each metric. `stage` builds it, and saves work in three ways:

- Most exchanges come again every epoch or step with nothing changed but their numbers. Where all the states
  are small sums, minima and maxima, the message's manifest and its `FusedReducer` are kept as a template.
- A rank cannot know a metric's total size before the roll call. If its own part suggests that the total is
  large, it sends a `ShardOffer` and leaves the states out. Should the ranks decide to gather after all, they
  stage again.
- The keys of a keyed state travel once. `KnownKeys` sends a digest of them from then on.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from metricsync.comm import Channel
from metricsync.errors import StateError, name_some
from metricsync.exchange.fused import FusedReducer, can_fuse
from metricsync.matching import Captured, History, Shardable
from metricsync.state import Form, Keyed, shuffle_replicas
from metricsync.wire import Message, Unsendable, pack, record

_MOST_TEMPLATES = 256
_MOST_KEY_BYTES = 4 * 2**20  # of the lists of keys that a channel remembers
_BYTES_PER_LIST = 200  # beside its text
# All that a manifest says of a tensor, and all that could stop it from being sent.
_traits_of = operator.attrgetter("__class__", "device", "requires_grad", "layout", "dtype", "shape")


@record
class ShardOffer(NamedTuple):
    """Says that a rank could compute a metric in shards. The fields are those of its `Shardable`."""

    description: str
    size: int
    limit: float


@record
class Payload(NamedTuple):
    """What one rank sends for one metric."""

    layout: str
    forms: Sequence[Form]  # one for each state, or none if the states stay behind
    idle: bool
    history: History = History()
    has_cached_value: bool = False
    updates: int | None = None  # sent only where it is needed, as equal manifests are quicker to merge
    attributes: dict[str, object] | None = None  # plain attributes that the class's `compute` needs
    offer: ShardOffer | None = None
    known_keys: str | None = None  # the version of the sender's `KnownKeys`, if a state is keyed
    generator_state: Tensor | None = None  # the sender's, if the class's `compute` draws random numbers
    seed: int | None = None  # with which a BootStrapper has resampled the sender's rows


Metadata = Sequence[Sequence[Payload]]  # for each metric, every rank's payload without its data


class Staged(NamedTuple):
    """This rank's message, ready to be posted."""

    message: Message
    payloads: Sequence[Payload]  # one for each metric, without the forms, which are in the message
    reducer: FusedReducer | None  # usable if every rank sends a message like this one


class _Templates(dict[Hashable, Staged]):
    """A channel's earlier messages, without their tensors."""


def stage(channel: Channel, captures: Sequence[Captured], in_shards: set[int] | None = None) -> Staged:
    """Build this rank's message, from a template if there is one.

    `in_shards` is None until the ranks have decided which metrics to compute in shards. From then on, exactly
    those leave their states out of the message.
    """
    templates, (key, tensors) = channel.state(_Templates), _template_key(captures)
    if template := templates.get(key):
        return Staged(template.message.with_tensors(tensors), template.payloads, template.reducer)

    offers, world = make_offers(captures), len(channel.transport.ranks)
    if in_shards is None:
        in_shards = {index for index, offer in offers.items() if offer.size * world > offer.limit}
    encoded: dict[tuple[int, type], Form] = {}  # so that metrics that share a state encode and send it once
    payloads = [
        _make_payload(captured, [] if index in in_shards else encode(captured, encoded), offers.get(index))
        for index, captured in enumerate(captures)
    ]
    for index, captured in enumerate(captures):
        if any(reduction.is_keyed for reduction in captured.layout.reductions.values()):
            payloads[index] = channel.state(KnownKeys).shorten(payloads[index])
    message = _pack_payloads(captures, payloads)
    message.accelerator = message.accelerator or _accelerator_of(captures)
    layouts = [captured.layout for captured in captures]
    forms = [payload.forms for payload in payloads]
    # An idle rank's states are left out of a merge, and counts of updates weigh it. Fusing does neither.
    are_plain = not any(payload.idle or payload.updates is not None for payload in payloads)
    reducer = FusedReducer(layouts, forms, message) if are_plain and can_fuse(layouts, forms) else None
    without_forms = [payload._replace(forms=()) for payload in payloads]
    if key and reducer:
        if len(templates) >= _MOST_TEMPLATES:
            templates.clear()
        templates[key] = Staged(message.with_tensors([]), without_forms, reducer)
    return Staged(message, without_forms, reducer)


def encode(captured: Captured, encoded: dict[tuple[int, type], Form]) -> list[Form]:
    """The form in which each state travels."""
    forms = []
    for (name, reduction), value in zip(captured.layout.reductions.items(), captured.values):
        if (key := (id(value), type(reduction))) not in encoded:
            try:
                encoded[key] = reduction.encode(captured.layout.quirks.as_sent(name, value))
            except Unsendable as error:
                raise _unsendable_state(captured, name, error) from None
        forms.append(encoded[key])
    return forms


def _make_payload(captured: Captured, forms: list[Form], offer: ShardOffer | None) -> Payload:
    layout, quirks = captured.layout, captured.layout.quirks
    if quirks.refused_if and captured.attributes.get(quirks.refused_if[0]):
        raise StateError(f"{captured.identity.label} {quirks.refused_if[1]}")
    is_counted = captured.is_windowed or any(
        reduction.needs_updates for reduction in layout.reductions.values()
    )
    return Payload(
        layout=layout.text,
        forms=forms,
        idle=captured.is_idle(),
        history=captured.history,
        has_cached_value=captured.has_cached_value,
        updates=captured.updates if is_counted else None,
        attributes={name: captured.attributes[name] for name in quirks.set_by_update} or None,
        offer=offer,
        generator_state=captured.generator_state,
        seed=captured.replica.seed if captured.replica else None,
    )


def _accelerator_of(captures: Sequence[Captured]) -> torch.device | None:
    """Where the merged states will go, for a rank that sends nothing from an accelerator."""
    devices = (captured.device_of(value) for captured in captures for value in captured.values)
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def ranks_share_a_seed(metadata: Metadata, are_identical: bool) -> bool:
    """True if two ranks resampled one BootStrapper with one seed. Of identical payloads, one may be given."""
    seeds = ([payload.seed for payload in payloads if payload.seed is not None] for payloads in metadata)
    return any(are_identical or len(set(by_rank)) < len(by_rank) for by_rank in seeds if by_rank)


def with_replicas_shuffled(captures: Sequence[Captured]) -> list[Captured]:
    """The captures, with the states of a BootStrapper's replicas in this rank's own order."""
    sources = shuffle_replicas(captures, [captured.replica for captured in captures])
    return [
        source._replace(identity=captured.identity, history=captured.history)
        for captured, source in zip(captures, sources)
    ]


def _template_key(captures: Sequence[Captured]) -> tuple[Hashable, list[Tensor]]:
    """A key that is equal for messages that differ in their numbers alone, or None; and each tensor once."""
    described: list[Hashable] = []
    values: list[Any] = []  # tensors, if `_traits_of` succeeds
    for captured in captures:
        has_only_numbers = captured.layout.is_elementwise and not captured.is_windowed
        if not (has_only_numbers and captured.updates):  # without an update it may be idle
            return None, []
        described += captured.layout.text, captured.history, captured.has_cached_value, captured.replica
        values += captured.values
    try:
        traits = tuple(map(_traits_of, values))
    except (AttributeError, RuntimeError):  # a list, or a nested tensor
        return None, []
    first_use: dict[int, int] = {}  # compute groups share tensors, and they form and dissolve
    sharing = tuple([first_use.setdefault(id(tensor), index) for index, tensor in enumerate(values)])
    return (*described, traits, sharing), [values[index] for index in first_use.values()]


def _pack_payloads(captures: Sequence[Captured], payloads: list[Payload]) -> Message:
    try:
        return pack(payloads, deduplicate=True)
    except Unsendable as whole:
        for captured, payload in zip(captures, payloads):  # find the state to blame
            for name, form in zip(captured.layout.reductions, payload.forms):
                try:
                    pack(form)
                except Unsendable as error:
                    raise _unsendable_state(captured, name, error) from None
        raise StateError(
            f"{name_some([captured.identity.label for captured in captures])} holds {whole}"
        ) from None


def _unsendable_state(captured: Captured, name: str, error: Unsendable) -> StateError:
    return StateError(
        f"state {name!r} of {captured.identity.label} holds {error} To leave it on its rank instead, "
        f"use metricsync.wrap(metric, local=[{name!r}])."
    )


def make_offers(captures: Sequence[Captured]) -> dict[int, ShardOffer]:
    """An offer for each metric that this rank could compute in shards."""
    return {
        index: ShardOffer(shardable.description, shardable.size, shardable.limit)
        for index, shardable in enumerate(shardables(captures))
        if isinstance(shardable, Shardable)
    }


def shardables(captures: Sequence[Captured]) -> list[Shardable | str]:
    """For each metric, what it takes to compute it in shards, or the reason why that cannot be done."""
    gathered = [captured for captured in captures if isinstance(captured.shardable, str)]
    travelling = {id(value) for captured in gathered for value in captured.values}
    return [
        captured.shardable
        if isinstance(captured.shardable, str) or travelling.isdisjoint(map(id, captured.values))
        else "a metric that shares its states needs them whole"
        for captured in captures
    ]


class KnownKeys:
    """Keeps the keys of a keyed state from travelling again while they stay the same.

    Every rank reads every manifest, so all ranks of a channel have seen the same lists of keys, and a rank
    sends a digest for a list that is known. One that was interrupted may have missed some. So each payload
    carries the version of what its rank knows, and if the versions differ, all ranks forget everything and
    send again.

    A channel keeps this as its `state(KnownKeys)`.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._texts: dict[str, str] = {}  # by digest
        self._bytes, self._version = 0, ""

    def shorten(self, payload: Payload) -> Payload:
        """The payload of a metric with a keyed state, as it is sent."""
        short = _with_keys(payload, lambda text: digest if (digest := _digest(text)) in self._texts else text)
        return short._replace(known_keys=self._version)

    def learn(self, metadata: Metadata) -> bool:
        """Take note of the new lists in every rank's payloads. False if the ranks know different lists."""
        keyed = [payload for payloads in metadata for payload in payloads if payload.known_keys is not None]
        if len({payload.known_keys for payload in keyed}) > 1:
            self.forget()
            return False
        sent = [
            block.keys for payload in keyed for form in filter(_holds_blocks, payload.forms) for block in form
        ]
        texts = [self._texts.get(text, text) for text in dict.fromkeys(sent)]
        if self._bytes > _MOST_KEY_BYTES and any(text not in self._texts for text in sent):
            self.forget()
        for text in texts:
            if (digest := _digest(text)) not in self._texts:
                self._version = _digest.__wrapped__(self._version + digest)
                self._texts[digest] = text
                self._bytes += len(text) + _BYTES_PER_LIST
        return True

    def expand(self, metadata: Metadata) -> Metadata:
        """The payloads of the exchange that was learnt last, with their keys in full."""
        return [
            payloads
            if payloads[0].known_keys is None
            else [_with_keys(payload, lambda text: self._texts.get(text, text)) for payload in payloads]
            for payloads in metadata
        ]


@functools.lru_cache(maxsize=64)
def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _holds_blocks(form: object) -> TypeGuard[list[Keyed]]:
    return type(form) is list and bool(form) and type(form[0]) is Keyed


def _with_keys(payload: Payload, change: Callable[[str], str]) -> Payload:
    def changed(form: Form) -> Form:
        return (
            [Keyed(change(keys), kind, values) for keys, kind, values in form]
            if _holds_blocks(form)
            else form
        )

    return payload._replace(forms=list(map(changed, payload.forms)))
