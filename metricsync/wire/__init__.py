"""Turns nested values into bytes and back, with no communication and no pickling.

A `Message` is a JSON manifest, which describes the value, and one flat body, which holds its tensors.
"""

from metricsync.wire.manifest import ALIGNMENT, Leaf, Manifest, align, parse_manifest
from metricsync.wire.message import Message, Unsendable, copy_value, overlaps, pack, require_dense
