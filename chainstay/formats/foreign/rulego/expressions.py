"""The nodes that choose a relation or change the message by an expression."""

from dataclasses import replace

from chainstay.formats.foreign.code import Code, constant, keyed, listed, loose, output_of
from chainstay.formats.foreign.expressions import translate
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.rulego.message import JSON, Branch
from chainstay.formats.foreign.rulego.visit import Visit
from chainstay.formats.foreign.texts import spliced, translated


def switch(visit: Visit) -> list[Branch]:
    cases = _cases(visit)
    choice = "".join(f"{constant(relation)} if {condition:o} else " for relation, condition in cases)
    return _choose(visit, Code(f"{choice}'Default'"), *(relation for relation, _ in cases), "Default")


def inclusive(visit: Visit) -> list[Branch]:
    cases = _cases(visit)
    matched = listed([loose(f"{constant(relation)} if {condition:o} else none") for relation, condition in cases])
    choice = loose(f"{matched.pipe('select | unique(true) | list')} or ['Default']")
    return _choose(visit, choice, *(relation for relation, _ in cases), "Default")


def type_switch(visit: Visit) -> list[Branch]:
    kind, known = visit.message.type, listed([constant(relation) for relation in visit.relations])
    return _choose(visit, Code(f"{kind} if {kind} in {known} else 'Default'"), *visit.relations, "Default")


def expression_filter(visit: Visit) -> list[Branch]:
    return _filter(visit, _expression(visit, visit.setting("expr")))


def field_filter(visit: Visit) -> list[Branch]:
    holders = {"dataNames": visit.message.msg.pipe("merge"), "metadataNames": visit.message.metadata}
    tests = [
        f"{constant(name.strip())} in {holder:o}"
        for setting, holder in holders.items()
        for name in visit.setting(setting).text().split(",")
        if name.strip()
    ]
    if visit.setting("checkAllKeys").flag():
        return _filter(visit, loose(" and ".join(tests) or "true"))
    return _filter(visit, loose(" or ".join(tests) or "false"))


def expression_transform(visit: Visit) -> list[Branch]:
    written = visit.setting("expr")
    value = _expression(visit, written) if written else _mapping(visit)
    data = output_of(visit.add("set", values={"data": value.pipe("string").template()})).key("data")
    return visit.success(replace(visit.message, data=data, data_type=visit.message.data_type if written else JSON))


def metadata_transform(visit: Visit) -> list[Branch]:
    changed = _mapping(visit).pipe("text_values")
    metadata = changed if visit.setting("isNew").flag() else visit.message.with_metadata(changed).metadata
    return visit.success(replace(visit.message, metadata=output_of(visit.add("set", values=metadata.template()))))


def _cases(visit: Visit) -> list[tuple[str, Code]]:
    cases = visit.setting("cases").items()
    for case in cases:
        visit.chain.draft.note_unused(case, "case then")
    return [(case["then"].required(), _expression(visit, case["case"])) for case in cases]


def _mapping(visit: Visit) -> Code:
    return keyed({key: _expression(visit, value) for key, value in visit.setting("mapping").fields().items()})


def _expression(visit: Visit, written: Part) -> Code:
    """It is written bare, or as text with `${...}` in it."""

    def read(text: str) -> Code:
        if "${" not in text:
            return translate(text, visit.names.language)
        pieces = visit.names.split(text.strip())
        return pieces[0] if len(pieces) == 1 and isinstance(pieces[0], Code) else spliced(pieces)

    return translated(written.holding(written.required()), read) or constant(None)


def _filter(visit: Visit, condition: Code) -> list[Branch]:
    return _choose(visit, Code(f"'True' if {condition:o} else 'False'"), "True", "False")


def _choose(visit: Visit, choice: Code, *relations: str) -> list[Branch]:
    visit.add("set", values={"relation": choice.template()}, route="{{ result.relation }}")
    return visit.routed(*relations)
