"""One node as it is translated: the steps that it adds, and the reading of its fields."""

from dataclasses import dataclass, field, replace
from typing import Any

from chainstay.formats.foreign.code import Code, keyed, output_of
from chainstay.formats.foreign.draft import Draft, Edges
from chainstay.formats.foreign.heym.references import References
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.texts import plain, translated


@dataclass
class Node:
    draft: Draft
    label: str
    data: Part
    after: Edges
    references: References
    acted_on: bool
    """Whether a node after it calls something."""
    steps: list[str] = field(default_factory=list)

    def add(self, kind: str, suffix: str = "", /, **fields: Any) -> Code:
        after = {self.steps[-1]: ["success"]} if self.steps else self.after
        self.steps.append(self.draft.add(self.label + suffix, kind, after, **fields))
        return output_of(self.steps[-1])

    def text(self, part: Part, default: str = "") -> str:
        return translated(part.as_text(default), self.references.text) or ""

    def value(self, part: Part) -> Any:
        return translated(part, self.references.value)

    def pairs(self, part: Part) -> dict[str, Any]:
        for pair in part.items():
            self.draft.note_unused(pair, "id key value")
        return {
            pair["key"].required(): self.value(pair["value"]) for pair in part.items() if pair["key"] or pair["value"]
        }

    def parents(self) -> str:
        """The outputs of the parents that ran, by label."""
        references = self.references
        return keyed({label: references.upstream[label] for label in references.parents}).pipe("compact").template()

    def retry(self, **more: bool) -> dict[str, Any] | None:
        if not self.data["retryEnabled"].flag():
            return {"attempts": 1} if self.data["retryEnabled"] else None
        wait = self.data["retryWaitSeconds"].number()
        wait = 5 if wait is None else wait
        attempts = self.data["retryMaxAttempts"].number() or 3
        return {"attempts": attempts, "initial_interval": wait, "backoff": 1, "max_interval": wait, **more}

    def connection(self, written: Part, name: str, timeout: float | None = None, **policy: str) -> str:
        self.draft.note_unused(written, "id label transport url headers command args env timeoutSeconds")
        default = ("streamable_http", "stdio") if written["url"] and not written["command"] else ("stdio",)
        transport = written["transport"].choice(*dict.fromkeys((*default, "sse", "streamable_http")))
        fields: dict[str, Any]
        if transport == "stdio":
            fields = {
                "command": plain(written["command"].required()),
                "args": [self.text(each) for each in written["args"].decoded().items()],
                "env": self._texts(written["env"]),
            }
        else:
            written["url"].required()
            fields = {
                "transport": transport,
                "url": self.text(written["url"]),
                "headers": self._texts(written["headers"]),
            }
        timeout = written["timeoutSeconds"].number() or timeout
        return self.draft.connection(name, written.at, **fields, timeout=timeout, **policy)

    def _texts(self, part: Part) -> dict[str, str]:
        return {name: self.text(value) for name, value in part.decoded().fields().items()}


def selection(output: Code, *keys: str) -> Code:
    return replace(output.pipe(f"only({', '.join(map(repr, keys))})"), whole=output)
