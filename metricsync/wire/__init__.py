"""Turns nested values into bytes and back, with no communication and no pickling.

A `Message` is a JSON manifest, which describes the value, and one flat body, which holds its tensors.
"""

from metricsync.wire.limits import Unsendable, check_size, require_dense
from metricsync.wire.manifest import ALIGNMENT, Leaf, Manifest, align, parse_manifest
from metricsync.wire.message import Message, copy_value, overlaps, pack
from metricsync.wire.records import record
