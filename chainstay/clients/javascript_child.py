"""The process that runs scripts. It is started by path, without site-packages, and imports little, to start fast.

A request is a length on a line and a marshalled tuple. A reply is a kind and a length on a line, then UTF-8.
"""

import _thread
import marshal
import os
import sys
import time
from typing import Any

# Joined into one line, so that its stack frames are told from the script's, which starts on line 2.
_HARNESS = r"""
(function (script, input, hasLongNumbers, limit) {
  const {parse, stringify, rawJSON} = JSON;
  const quiet = () => {};
  globalThis.console = new Proxy({}, {get: () => quiet});
  const given = new Set();
  const exact = (key, value, context) => {
    if (typeof value !== "number" || Number.isSafeInteger(value) || !/^-?\d+$/.test(context.source)) return value;
    given.add(value = BigInt(context.source));
    return value;
  };
  BigInt.prototype.toJSON = function () {
    return given.has(this.valueOf()) ? rawJSON(this.toString()) : this.valueOf();
  };
  const refuse = (key, what, remedy) => {
    throw `The result holds ${what}${key ? ` at "${key}"` : ""}, which JSON cannot carry. ${remedy}.`;
  };
  const check = (key, value) => {
    switch (typeof value) {
      case "string": return value.toWellFormed();
      case "number": return isFinite(value) ? value : refuse(key, value, "Return a finite number or null");
      case "bigint": return refuse(key, "a BigInt", "Convert it with String() or Number()");
      case "function": case "symbol": return refuse(key, "a " + typeof value, "Return plain data");
      case "object":
        if (value instanceof Map || value instanceof Set || value instanceof Iterator)
          refuse(key, "a Map, Set or iterator", "Convert it with Array.from() or Object.fromEntries()");
        if (value instanceof Error) refuse(key, "an Error", "Throw it, or return its message");
        if (value instanceof Promise) refuse(key, "a Promise", "Scripts are synchronous");
    }
    return value;
  };
  try {
    const text = stringify(script(...parse(input, hasLongNumbers ? exact : undefined)), check) ?? "null";
    return text.length > limit ? null : text;
  } catch (error) {
    throw error instanceof Error || typeof error === "string" ? error : stringify(error);
  }
})
""".replace("\n", " ")

_ERROR_CHARACTERS = 4000
_NICENESS = 5


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def _answer(quickjs: Any, harness: bytes, request: tuple[Any, ...], memory: int, limit: int) -> tuple[str, bytes]:
    source, arguments, has_long_numbers = request
    context = quickjs.Context()
    context.set_memory_limit(memory)
    try:
        if arguments is None:
            context.compile(source)
            return "ok", b"null"
        text = context.eval_bytecode(harness)(context.eval(source), arguments, has_long_numbers, limit)
    except (quickjs.JSException, ValueError, MemoryError) as error:
        message, at, stack = str(error).partition("\n    at ")
        message = message.rstrip().removesuffix("\nundefined")  # the stack of something that is no Error
        return "error", (message[:_ERROR_CHARACTERS] + at + stack[:_ERROR_CHARACTERS]).encode(errors="replace")
    result = b"" if text is None else text.encode(errors="replace")
    return ("ok", result) if 0 < len(result) <= limit else ("large", b"")


def main(library_folder: str, parent: str, memory: str, limit: str) -> None:
    # QuickJS releases the GIL, so this thread runs even while a script spins.
    _thread.start_new_thread(_exit_with, (int(parent),))
    os.nice(_NICENESS)  # runaway scripts must leave the worker time for its heartbeats
    sys.path.append(library_folder)
    quickjs = __import__("_quickjs")
    harness = quickjs.Context().compile(_HARNESS)
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    kind, reply = "ready", b""
    while True:
        replies.write(b"%b %d\n%b" % (kind.encode(), len(reply), reply))
        replies.flush()
        size = requests.readline()
        if not size:
            return
        kind, reply = _answer(quickjs, harness, marshal.loads(requests.read(int(size))), int(memory), int(limit))


if __name__ == "__main__":
    main(*sys.argv[1:])
