"""A flow as native YAML that is fit to share: readable, and with no credential in it."""

import re
from copy import deepcopy
from decimal import Decimal
from functools import reduce
from io import StringIO
from operator import getitem
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from chainstay.flow.checks import Keys
from chainstay.secrets.finding import find_credentials, replace_credential
from chainstay.templates.sandbox import VARIABLE


def without_credentials(flow: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Keys]]:
    """The flow with a `${NAME}` for each credential written in it, and the place of each name."""
    cleaned = deepcopy(flow)
    names: dict[str, str] = {}
    places: dict[str, Keys] = {}
    for keys, secret in find_credentials(flow):
        holder = reduce(getitem, keys[:-1], cleaned)
        if VARIABLE.search(secret) or secret not in holder[keys[-1]]:
            continue
        if secret not in names:
            stem = name = _name(flow, keys)
            while name in places:
                name = f"{stem}_{len(places) + 1}" if name == stem else f"{name}_"
            names[secret], places[name] = name, keys
        holder[keys[-1]] = replace_credential(holder[keys[-1]], secret, names[secret])
    return cleaned, places


def _name(flow: dict[str, Any], keys: Keys) -> str:
    if keys[0] == "webhook":
        return "WEBHOOK_SECRET"
    holder = reduce(getitem, keys[:-1], flow)
    owner = flow["steps"][keys[1]]["id"] if keys[0] == "steps" else keys[1]
    if "servers" in keys and isinstance(holder, dict):
        owner = holder.get("name", owner)
    what = keys[-1] if "env" in keys or keys[-1] == "api_key" else "token"
    return re.sub(r"^(?=\d)|[^A-Z0-9]+", "_", f"{owner}_{what}".upper())


class _Representer(RoundTripRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> Any:
        is_plain = all(line.isprintable() for line in text.split("\n"))
        is_block = is_plain and "\n" in text.strip() and not text[0].isspace()
        is_quoted = not is_plain or "\n" in text or ("'" in text and text.startswith("{"))
        style = "|" if is_block else '"' if is_quoted or text == "<<" else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def long_number(self, number: Decimal) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:float", str(number))

    def null(self, _: None) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:null", "null")


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(Decimal, _Representer.long_number)
_Representer.add_representer(type(None), _Representer.null)


def to_yaml(data: Any) -> str:
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.width = 2**30  # A folded template is harder to read than a long one.
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(data, text := StringIO())
    return text.getvalue()
