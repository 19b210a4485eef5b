"""Templates: `{{ expressions }}` over a run's data and `${NAME}` from the environment. Data is never evaluated."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeVar
from urllib.parse import quote

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context

from chainstay.errors import ChainstayError
from chainstay.json_schema.spellings import UnclearError
from chainstay.json_values import MISSING, as_text, kind_of, lookup, shorten
from chainstay.notation import made_from
from chainstay.templates import filters, quota
from chainstay.templates.sandbox import ENVIRONMENT, VARIABLE, Authored, Rewriter, Sandbox, path_of

Scope = Mapping[str, Any]
T = TypeVar("T")
WATCHER = "_watcher"
"""If a scope has this entry, it renders in the template's place. It is given the renderer, the paths and the scope."""


def _url_part(value: Any) -> str:
    if isinstance(value, Authored):
        return value
    text = filters.text(value)
    if text in (".", ".."):
        raise ValueError(f"the value {text!r} would change the URL's path")
    return quote(text, safe="")


_TEXT = Sandbox(filters.text)
_URL = Sandbox(_url_part)
_FAILURES = (
    jinja2.TemplateError,
    ArithmeticError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    RecursionError,
    SyntaxError,
    MemoryError,
)


class Template:
    """One parsed text. Get it from `template`, which caches."""

    def __init__(self, source: str) -> None:
        self.source = source
        tree = self._guard(lambda: _TEXT.parse(source))
        output = tree.body[0].nodes if len(tree.body) == 1 and isinstance(tree.body[0], nodes.Output) else []
        self._whole = len(output) == 1 and not isinstance(output[0], nodes.TemplateData)
        self._path = path_of(output[0]) if self._whole else None

    def render(self, scope: Scope) -> Any:
        """The value of a template that is exactly one expression; otherwise text."""
        return scope[WATCHER](self._render, self.paths, scope) if WATCHER in scope else self._render(scope)

    def render_url(self, scope: Scope) -> str:
        return scope[WATCHER](self._render_url, self.paths, scope) if WATCHER in scope else self._render_url(scope)

    def _render(self, scope: Scope) -> Any:
        if self._path:  # Most templates are a plain path, and this runs once per argument per row.
            value: Any = scope
            for key in self._path:
                value = lookup(value, key)
            if value is not MISSING:
                return value
        quota.start()
        if not self._whole:
            return _with_notation(self._guard(lambda: _joined(self._compiled, scope)), self._row_keys, scope)
        return self._guard(lambda: filters.plain(_assigned(self._compiled, scope)))

    def _render_url(self, scope: Scope) -> str:
        quota.start()
        return self._guard(lambda: _joined(self._compiled_url, scope))

    @cached_property
    def reads(self) -> frozenset[tuple[str, str | None]]:
        """Each name that it uses, with the key looked up in it where that is written out."""
        return frozenset((path[0], path[1] if len(path) > 1 else None) for path in self.paths)

    @cached_property
    def paths(self) -> frozenset[tuple[str, ...]]:
        """Each name that it uses, followed by as many keys as are written out."""
        self._compiled  # noqa: B018  (an unknown filter only shows when compiling)
        tree = _TEXT.parse(self.source)
        names = meta.find_undeclared_variables(tree) - set(_TEXT.globals)
        return frozenset(path for path in _paths(tree) if path[0] in names)

    @cached_property
    def _row_keys(self) -> list[str]:
        return sorted(key for name, key in self.reads if name == "row" and key)

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return self._guard(lambda: self._compile(_TEXT, self._whole))

    @cached_property
    def _compiled_url(self) -> jinja2.Template:
        return self._guard(lambda: self._compile(_URL, False))

    def _compile(self, sandbox: Sandbox, whole: bool) -> jinja2.Template:
        tree = Rewriter().visit(sandbox.parse(self.source))
        if whole:
            tree = nodes.Template([nodes.Assign(nodes.Name("value", "store"), tree.body[0].nodes[0])])
        compiled = sandbox.from_string(tree.set_lineno(1).set_environment(sandbox))
        compiled.globals = sandbox.globals  # Each rendering lists their keys, which is slow in Jinja's ChainMap.
        return compiled

    def _guard(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except _FAILURES as error:
            cause = error.message if isinstance(error, jinja2.TemplateError) else str(error)
            details = error.details if isinstance(error, UnclearError) else None
            raise ChainstayError("template", f"In {shorten(self.source, 120)!r}: {cause}", details=details) from None


def _context(compiled: jinja2.Template, scope: Scope) -> Context:
    """Jinja's own merging of the globals would take longer than most templates."""
    return compiled.new_context({**_TEXT.globals, **scope}, shared=True)


def _assigned(compiled: jinja2.Template, scope: Scope) -> Any:
    for _ in compiled.root_render_func(context := _context(compiled, scope)):
        pass
    return context.vars["value"]


def _joined(compiled: jinja2.Template, scope: Scope) -> str:
    parts, size = [], 0
    for part in compiled.root_render_func(_context(compiled, scope)):
        size += len(part)
        quota.allow(size)
        parts.append(part)
    return "".join(parts)


def _with_notation(text: str, keys: list[str], scope: Scope) -> Any:
    """Jinja prints a cell as plain text, but `-{{ row.amount }}` is still written as that column is."""
    return made_from(text, *(lookup(scope.get("row"), key) for key in keys)) if keys else text


def _paths(node: nodes.Node) -> Iterator[tuple[str, ...]]:
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        children = [node.node.node, *node.iter_child_nodes(exclude=("node",))]
    elif path := path_of(node):
        yield tuple(map(str, path))
        return
    else:
        children = list(node.iter_child_nodes())
    for child in children:
        yield from _paths(child)


template = lru_cache(maxsize=20_000)(Template)


def uses_data(text: str) -> bool:
    return "{{" in text or "{%" in text


def texts(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Every text inside a value, with the keys that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts(item, (*path, key))


def literal(text: str) -> str:
    """A template that gives exactly this text."""
    if not uses_data(text) and not VARIABLE.search(text):
        return text
    return text.replace("{", "{{ '{' }}")


def render(value: Any, scope: Scope) -> Any:
    """A value that the author wrote, with every template in it filled in."""
    if isinstance(value, str):
        if uses_data(value):
            return template(value).render(scope)
        return VARIABLE.sub(lambda match: scope[ENVIRONMENT](*match.groups()), value) if "${" in value else value
    if isinstance(value, dict):
        return {key: render(item, scope) for key, item in value.items()}
    if isinstance(value, list):
        return [render(item, scope) for item in value]
    return value


def render_text(source: Any, scope: Scope) -> str:
    return as_text(render(source, scope))


def render_url(source: str, scope: Scope) -> str:
    """Data is escaped so that it stays one value. Only an expression at the very start may give an address."""
    if source.startswith("{{"):
        head, close, source = source.partition("}}")
        return render_text(head + close, scope) + template(source).render_url(scope)
    return template(source).render_url(scope) if uses_data(source) else render_text(source, scope)


def condition(source: str | bool, scope: Scope) -> bool:
    value = render(source.strip() if isinstance(source, str) else source, scope)
    if not isinstance(value, bool):
        raise ChainstayError(
            "template",
            f"The condition {shorten(source, 120)!r} gave {kind_of(value)} ({shorten(value, 60)!r}), not true or "
            "false. Put the whole comparison inside one {{ }}.",
        )
    return value


def may_take_long(written: Any) -> bool:
    return any(any(sign in text for sign in ("{%", "range", "regex_")) for _, text in texts(written))
