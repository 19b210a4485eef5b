"""The time and size that one template may use, so that a runaway fails alone."""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from chainstay import limits
from chainstay.errors import ChainstayError

_local = threading.local()


def start() -> None:
    _local.deadline = time.thread_time() + limits.TEMPLATE_SECONDS


def spend() -> None:
    if time.thread_time() > _local.deadline:
        raise exhausted()


def seconds_left() -> float:
    return float(max(_local.deadline - time.thread_time(), 0.001))


def exhausted() -> ChainstayError:
    return ChainstayError(
        "too_large",
        f"A template ran for over {limits.TEMPLATE_SECONDS:g} s. Use `for_each` or a `script` step for heavy work.",
    )


def paced(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        spend()
        yield item


def allow(size: float, most: int = limits.TEMPLATE_SIZE) -> None:
    if size > most:
        raise ChainstayError("too_large", f"A template would build a value of size {size:,.0f}; the limit is {most:,}.")
