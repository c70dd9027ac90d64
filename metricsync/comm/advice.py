"""The likely causes of a timeout, fitted to the program that is running."""

from __future__ import annotations

from metricsync.callsite import stack

_CAUSES = """Likely causes:
  - The missing rank is slow, has died or is in another collective. Read its log; if it is only slow, \
raise metricsync.configure(timeout=...).
  - It does not make this call. Call it on every rank, or pass sync_on_compute=False for a local value.
  - It had no new data, and answered from its cache. Pass compute_with_cache=False."""
_LIGHTNING = """
  - Lightning's progress bar reorders its own reductions on rank 0. \
Add metricsync.lightning.MetricSyncCallback() to the Trainer's callbacks."""


def on_timeout() -> str:
    return _CAUSES + (_LIGHTNING if _in_trainer_without_callback() else "")


def _in_trainer_without_callback() -> bool:
    # Found on the stack, so that this module need not import Lightning.
    for frame in stack():
        if str(frame.f_globals.get("__name__")).startswith(("lightning.pytorch.", "pytorch_lightning.")):
            callbacks = getattr(frame.f_locals.get("trainer"), "callbacks", None)
            if callbacks is not None:
                classes = (cls for callback in callbacks for cls in type(callback).__mro__)
                return all(cls.__name__ != "MetricSyncCallback" for cls in classes)
    return False
