"""Jinja's sandbox, adjusted to JSON data."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import reduce
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, nodes
from jinja2.lexer import TokenStream
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing
from jinja2.visitor import NodeTransformer

from chainstay.exact_json import fraction
from chainstay.json_values import MISSING, explain_missing, lookup
from chainstay.notation import made_from
from chainstay.templates import arithmetic, filters, quota

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*|secret:[0-9a-f]+)(?::-([^}]*))?\}")
ENVIRONMENT = "_environment"
"""The scope's entry that reads a `${NAME}`: a function of the name and the default."""


class Authored(str):
    """Text from the environment. It counts as the author's own, so it is not escaped as data is."""


class _Missing(StrictUndefined):
    __slots__ = ()

    @property
    def _undefined_message(self) -> str:
        if self._undefined_hint or self._undefined_obj is missing:
            return self._undefined_hint or f"there is nothing named {self._undefined_name!r} here."
        return explain_missing(self._undefined_obj, self._undefined_name)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})
    intercepted_unops = frozenset({"+", "-"})

    def __init__(self, finalize: Callable[[Any], str]) -> None:
        # No comments: `{#` is common in ordinary text.
        super().__init__(
            undefined=_Missing,
            finalize=finalize,
            keep_trailing_newline=True,
            optimized=False,
            comment_start_string="{#\0",
        )
        self.globals = {name: self.globals[name] for name in ("range", "dict", "namespace")}
        self.filters = {
            **filters.FILTERS,
            "_compare": lambda left, name, right: arithmetic.COMPARISONS[name](left, right),
            "_quoted": arithmetic.Quoted,
            "_tested": arithmetic.tested,
            "_method": filters.method,
            "_paced": quota.paced,
            "_authored": Authored,
        }
        self.tests = {**self.tests, **arithmetic.TESTS}

    def _tokenize(
        self, source: str, name: str | None, filename: str | None = None, state: str | None = None
    ) -> TokenStream:
        tokens = _exact_numbers(self.lexer.tokeniter(source, name, filename, state))
        return TokenStream(self.lexer.wrap(tokens, name, filename), name, filename)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, LoopContext | Namespace):
            return super().getattr(obj, attribute)
        return self.getitem(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Undefined):
            return obj  # So that `a.b.c | default(...)` covers a missing `b`.
        if argument in getattr(type(obj), "_fields", ()):  # One of `groupby`'s pairs.
            return getattr(obj, argument)
        found = lookup(obj, argument)
        return self.undefined(obj=obj, name=argument) if found is MISSING else found

    def call_filter(self, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        quota.spend()  # `map` comes here for each item.
        return super().call_filter(name, value, *args, **kwargs)

    def call_test(self, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        quota.spend()
        return super().call_test(name, value, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        left, right = arithmetic.operands(operator, left, right)
        if operator == "%" and isinstance(left, str):
            return filters.percent(left, right)
        if operator == "**" and abs(left) > 1:
            quota.allow(float(right) * math.log10(abs(left)), 1000)
        if operator == "*":
            _allow_product(left, right)
            _allow_product(right, left)
        if operator == "+" and isinstance(left, str | list) and isinstance(right, str | list):
            quota.allow(len(left) + len(right))
        return made_from(arithmetic.calculate(self.binop_table[operator], left, right), left, right)

    def call_unop(self, context: Context, operator: str, arg: Any) -> Any:
        return arithmetic.calculate(self.unop_table[operator], arithmetic.operands("-", 0, arg)[1])


def _exact_numbers(tokens: Iterable[tuple[int, str, str]]) -> Iterator[tuple[int, str, str]]:
    """Jinja would round a long fraction, so it is given `('DIGITS' | float)` in its place."""
    for line, kind, text in tokens:
        if kind == "float" and isinstance(fraction(digits := text.replace("_", "")), Decimal):
            kinds = ("operator", "string", "operator", "name", "operator")
            yield from zip([line] * 5, kinds, ("(", repr(digits), "|", "float", ")"), strict=True)
        else:
            yield line, kind, text


def _allow_product(value: Any, times: Any) -> None:
    if isinstance(times, int) and isinstance(value, str):
        quota.allow(len(value) * times)
    elif isinstance(times, int) and isinstance(value, list | tuple):
        quota.allow(len(value) * times, filters.MOST_ITEMS)
    elif isinstance(times, int):
        quota.allow(times.bit_length(), 4000)


def _filter(node: nodes.Expr, name: str, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(args), [], None, None, lineno=node.lineno)


def _is_quoted(node: nodes.Expr, parent: nodes.Expr) -> bool:
    """Whether it is text in quotes, or the start of a chain such as `'+' + code + number`."""
    if isinstance(node, nodes.Add) and isinstance(parent, nodes.Add):
        return _is_quoted(node.left, node) or _is_quoted(node.right, node)
    return isinstance(node, nodes.Const) and isinstance(node.value, str)


def _as_test(node: nodes.Expr) -> nodes.Expr:
    if isinstance(node, nodes.And | nodes.Or):
        node.left, node.right = _as_test(node.left), _as_test(node.right)
    match path_of(node):
        case ("row", column):
            return _filter(node, "_tested", nodes.Const(column))
    return node


class Rewriter(NodeTransformer):
    """Applies the rules that Jinja has no setting for."""

    _REFUSED = (nodes.Macro, nodes.CallBlock, nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, (*self._REFUSED, nodes.AssignBlock, nodes.FilterBlock)):
            raise TemplateSyntaxError("only `if`, `for` and one-line `set` statements are supported", node.lineno)
        return super().generic_visit(node)

    def visit_TemplateData(self, node: nodes.TemplateData) -> list[nodes.Expr]:
        pieces = VARIABLE.split(node.data)
        parts: list[nodes.Expr] = [nodes.TemplateData(pieces[0])]
        for name, default, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            read = nodes.Call(
                nodes.Name(ENVIRONMENT, "load"), [nodes.Const(name), nodes.Const(default)], [], None, None
            )
            parts += [_filter(read, "_authored"), nodes.TemplateData(after)]
        return parts

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        node.iter = _filter(node.iter, "_paced")  # type: ignore[arg-type]
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Call:
        if isinstance(node.node, nodes.Getattr):
            node.node = _filter(node.node.node, "_method", nodes.Const(node.node.attr))
        self.generic_visit(node)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Filter:
        self.generic_visit(node)
        return _filter(nodes.List(node.nodes, lineno=node.lineno), "join")

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        self.generic_visit(node)
        lefts = [node.expr, *(each.expr for each in node.ops)]
        tests: list[nodes.Expr] = [
            _filter(left, "_compare", nodes.Const(each.op), each.expr)
            for left, each in zip(lefts, node.ops, strict=False)
        ]
        return reduce(nodes.And, tests)

    def visit_Add(self, node: nodes.BinExpr) -> nodes.BinExpr:
        left, right = (_is_quoted(side, node) for side in (node.left, node.right))
        self.generic_visit(node)
        node.left = _filter(node.left, "_quoted") if left else node.left
        node.right = _filter(node.right, "_quoted") if right else node.right
        return node

    visit_Mul = visit_Mod = visit_Add

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.CondExpr:
        self.generic_visit(node)
        node.test, node.expr2 = _as_test(node.test), node.expr2 or nodes.Const(None)
        return node

    def visit_If(self, node: nodes.If) -> nodes.If:
        self.generic_visit(node)
        node.test = _as_test(node.test)  # type: ignore[arg-type]
        return node

    def visit_Not(self, node: nodes.Not) -> nodes.Not:
        self.generic_visit(node)
        node.node = _as_test(node.node)
        return node

    def visit_And(self, node: nodes.And) -> nodes.And:
        self.generic_visit(node)
        node.left = _as_test(node.left)
        return node

    def visit_Getattr(self, node: nodes.Getattr | nodes.Getitem) -> nodes.Expr:
        path = path_of(node)
        if path and path[0] == "previous":  # There is no result before the first round, and so no key in it.
            first = nodes.Test(nodes.Name("previous", "load"), "none", [], [], None, None)
            return nodes.CondExpr(first, nodes.Const(None), node)
        self.generic_visit(node)
        return node

    visit_Getitem = visit_Getattr


def path_of(node: nodes.Node) -> tuple[Any, ...] | None:
    """The name and keys of an expression such as `a.b[0]`; None for any other."""
    if isinstance(node, nodes.Name):
        return (node.name,)
    if isinstance(node, nodes.Getattr) and (path := path_of(node.node)):
        return (*path, node.attr)
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and (path := path_of(node.node)):
        return (*path, node.arg.value)
    return None
