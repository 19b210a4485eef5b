"""Runs JavaScript in QuickJS, in child processes that can be killed whatever the script is doing."""

import asyncio
import json
import marshal
import os
import re
import sys
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from chainstay import limits
from chainstay.clients import memory
from chainstay.clients.child_pool import ChildEndedError, ChildPool, read_reply
from chainstay.errors import ChainstayError
from chainstay.exact_json import quickly

_PROCESSES = 32
_PER_SCRIPT = 8  # so that one runaway script over many rows cannot fill the pool
_LONG_NUMBER = re.compile(r"[:,\[]-?\d{16}")
_FRAME = re.compile(r"\(<input>:(\d+)|\A<input>:(\d+)\S*\Z")  # a call, or the place of a syntax error
_FREEZE = """
(now => {
  let seed = Math.floor(now * 1000 % 2147483646) + 1;
  Math.random = () => (seed = seed * 48271 % 2147483647) / 2147483647;
  const Real = Date, millis = Math.floor(now);
  Real.now = () => millis;
  globalThis.performance = {now: () => 0, timeOrigin: millis};
  globalThis.Date = new Proxy(Real, {
    apply: () => new Real(millis).toString(),
    construct: (_, given, kind) => Reflect.construct(Real, given.length ? given : [millis], kind),
  });
})
""".replace("\n", " ")  # It shares line 1 with the function's head, so that the script's line numbers hold.


class JavaScript:
    def __init__(self) -> None:
        self._pool = ChildPool(_command, {}, size=_PROCESSES, spare=_PER_SCRIPT)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(
        self,
        body: str,
        variables: dict[str, Any],
        *,
        seconds: float = limits.SCRIPT_SECONDS,
        frozen_at: float | None = None,
    ) -> Any:
        """What the function body returns when called with the variables as its parameters.

        Two runs that are `frozen_at` the same time see that time throughout, and the same random numbers.
        """
        for name in variables:
            if not name.replace("$", "_").isidentifier():
                raise ChainstayError("script_error", f"{name!r} cannot name a JavaScript variable. Rename it.")
        try:
            arguments = json.dumps(list(variables.values()), allow_nan=False, separators=(",", ":"), default=_as_double)
        except (TypeError, ValueError, RecursionError) as error:
            raise ChainstayError("script_error", f"The script's variables are not JSON: {error}.") from None
        prelude = "" if frozen_at is None else f"{_FREEZE}({frozen_at * 1000});"
        return await self._call(body, ", ".join(variables), arguments, seconds, prelude)

    async def syntax_error(self, body: str) -> str | None:
        """Why the body does not compile, if it does not. Nothing in it is run."""
        try:
            await self._call(body, "", None, limits.SCRIPT_SECONDS)
        except ChainstayError as error:
            return error.message
        return None

    async def close(self) -> None:
        await self._pool.close()

    async def _call(self, body: str, parameters: str, arguments: str | None, seconds: float, prelude: str = "") -> Any:
        source = f"{prelude}(function ({parameters}) {{\n{body}\n}})"
        request = marshal.dumps((source, arguments, bool(arguments and _LONG_NUMBER.search(arguments))))
        try:
            async with self._shares.setdefault(body, asyncio.Semaphore(_PER_SCRIPT)), self._pool.child() as child:
                assert child.stdin
                async with asyncio.timeout(seconds):
                    child.stdin.write(b"%d\n%b" % (len(request), request))
                    kind, reply = await read_reply(child)
        except TimeoutError:
            message = f"The script was stopped after {seconds:g} s. Look for an endless loop, or do less in it."
            raise ChainstayError("script_error", message) from None
        except ChildEndedError:
            message = "The script's process ended without an answer. Check that the machine has memory to spare."
            raise ChainstayError("script_error", message) from None
        if kind == b"large":
            message = f"The script's result is over {limits.RESULT_BYTES // limits.MB} MB. Return less."
            raise ChainstayError("too_large", message)
        if kind == b"error":
            raise ChainstayError("script_error", _explain(reply.decode(), body, parameters))
        try:
            return await memory.parsed(reply, lambda: quickly(json.loads, reply))
        except RecursionError:
            raise ChainstayError("too_large", "The script's result is nested too deeply. Flatten it.") from None


def _command() -> list[Any]:
    library = find_spec("_quickjs")
    if library is None or library.origin is None:
        raise ChainstayError("script_error", "Scripts need QuickJS. Install it with: pip install quickjs-ng")
    program = Path(__file__).with_name("javascript_child.py")
    settings = (Path(library.origin).parent, os.getpid(), limits.SCRIPT_MEMORY, limits.RESULT_BYTES)
    return [sys.executable, "-I", "-S", program, *settings]


def _explain(error: str, body: str, parameters: str) -> str:
    message, _, stack = error.partition("\n    at ")
    needs = f"needs more than {limits.SCRIPT_MEMORY // limits.MB} MB of memory"
    if message == "InternalError: out of memory":
        message = f"The script {needs}. Have it hold less."
    elif message == "null":  # what QuickJS throws when there is no room left for an error
        message = f"The script {needs}, or threw null."
    elif message == "TypeError: circular reference":
        message = "A value contains itself (a circular reference), which JSON cannot carry. Return plain data."
    elif message.startswith("SyntaxError") and stack.startswith("<input>:1:") and "\n" not in stack.strip():
        message = f"One of the variables ({parameters}) is named with a JavaScript keyword. Rename it."
    numbers = (int(call or place) for call, place in _FRAME.findall(stack.strip()))
    line = next((number - 1 for number in numbers if number > 1), None)  # line 1 is ours
    return f"Line {min(line, len(body.splitlines()))} of the script: {message}" if line else message


def _as_double(value: Any) -> float:
    """Some programs print every double with 17 digits. JavaScript would round any other long number."""
    if not isinstance(value, Decimal):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    if Decimal(f"{float(value):.17g}") != value:
        message = f"JavaScript would round {str(value)[:60]}. Give it to the script with `| string` or `| round`."
        raise ChainstayError("script_error", message)
    return float(value)
