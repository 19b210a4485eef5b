"""Makes a node type from a function: the spec from its signature, and the call from its body."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model
from pydantic_core import to_jsonable_python

from chainstay.engine.call import Call, CallContext, NodeType
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep
from chainstay.json_values import dumps, loads
from chainstay.nodes import NODES
from chainstay.templates.render import Scope, render

Function = Callable[..., Awaitable[Any]]
_TIMEOUT = 30.0


def node(*, read_only: bool = False, idempotent: bool = False) -> Callable[[Function], NodeType]:
    """The function's name is the step's `type`, its parameters are the step's fields, and it returns `result`.

    Unless it is `read_only` or `idempotent`, it is a write that is never called twice unasked.
    """

    def define(function: Function) -> NodeType:
        name, fields = function.__name__, _fields(function)
        # In a file any field may be a template, so the types are checked once it is rendered.
        written: dict[str, Any] = {key: (Any, ... if default is ... else None) for key, (_, default) in fields.items()}
        written["type"] = (Literal[name], name)
        spec = create_model(name, __base__=CallStep, __doc__=function.__doc__, **written)
        spec.activity = f"chainstay.node.{name}"
        spec.default_timeout = _TIMEOUT
        spec.effect = "none" if read_only else "any"
        typed = create_model(name, __config__=ConfigDict(coerce_numbers_to_str=True), **fields)

        async def prepare(step: CallStep, context: CallContext) -> Call:
            rendered = await context.compute(_render, step.model_dump(include=set(fields), exclude_unset=True))
            try:
                arguments = typed.model_validate(rendered)
            except ValidationError as error:
                problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
                raise ChainstayError("invalid_arguments", f"The fields do not fit {name}: {problems}.") from None

            async def send() -> dict[str, Any]:
                return {"result": to_jsonable_python(await function(**dict(arguments)))}

            request = {"connection": "python", "tool": name, "arguments": rendered}
            return Call(send, request, write=not read_only, repeatable=idempotent, timeout=_TIMEOUT)

        return NodeType(spec, prepare)

    return define


def _fields(function: Function) -> dict[str, Any]:
    """Each parameter's type and default."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"Define {name} with `async def`, and run blocking code in `asyncio.to_thread`.")
    if name in NODES:
        raise TypeError(f"{name} is one of Chainstay's own node types. Rename the function.")
    for key, parameter in parameters.items():
        if key in CallStep.model_fields or hasattr(CallStep, key):
            raise TypeError(f"Every step has a `{key}` already. Rename that parameter of {name}.")
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"The parameter `{key}` of {name} cannot be given by name, so no field can fill it.")
    hints = get_type_hints(function, include_extras=True)
    return {
        key: (hints.get(key, Any), ... if each.default is each.empty else each.default)
        for key, each in parameters.items()
    }


def _render(written: Any, scope: Scope) -> Any:
    return loads(dumps(render(written, scope)))  # Tables become lists.
