"""Foreign expressions, translated and then evaluated by the native templates."""

import json
import operator
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.errors import ChainstayError
from chainstay.formats.foreign.code import INPUT, Code
from chainstay.formats.foreign.heym.references import References
from chainstay.formats.foreign.parts import UnsupportedError
from chainstay.formats.foreign.rulego.message import FIRST, Branch, Names
from chainstay.formats.foreign.texts import joined, json_template, plain, text_template
from chainstay.templates.render import render, template, texts, uses_data

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
HEYM = References({"a": INPUT}, ["a"], alone=False)
RULEGO = Names(Branch("", "", {}, FIRST, {}), {"unit": "C"})
DATA = {
    "n": 7,
    "half": 0.5,
    "name": " Ann Lee",
    "first": "Ann",
    "last": "Lee",
    "items": [{"id": 2, "on": True}, {"id": 1}, {"id": 3, "on": True}],
    "box": {"length": 9, "a-b": [1, None, 1]},
}
AWKWARD = st.lists(st.sampled_from([*"{}%$#'\"\\\n\r aé😀:-", "${HOME}", "{{", "{%", "raw"]), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$a.items[0].id", 2),
        ("$a.items[-1]['id']", 3),
        ("$a.missing.deeper", None),
        ("Hi $a.first, $a.missing. It is $5 or $USD.", "Hi Ann, $a.missing. It is $5 or $USD."),
        ("$a.first and $a.last", "Ann and Lee"),
        ("$a.first - $a.last", "Ann - Lee"),
        ("($a.n)", "(7)"),
        ("$a.n - $a.half", 6.5),
        ("($a.n + 1) * -2", -16),
        ("int('4') + $a.n", 11),
        ('$int("10")', 10),
        ("$a.n > 5 ? 'big' : 'small'", "big"),
        ("'$a.first' == 'Ann' ? 'Hi $a.last' : ''", "Hi Lee"),
        ("$a.missing > 5 or not $a.n == 7", False),
        ("$a.name.trim().lower().split(' ').last()", "lee"),
        ("$a.name.substring(1, 4).replace('n', 'm')", "Amm"),
        ("$a.items.length + $a.box.length", 12),
        ("$a.items.filter('item.id >= 2').map('item.id').join('+')", "2+3"),
        ('$a.items.sort("item.id").take(2).map("item.on")', [None, True]),
        ("$a.box['a-b'].notNull().distinct().add(2)", [1, 2]),
        ("$array(1, $array(2)).flat().contains(2)", True),
        ("$a.name.indexOf('L') + $range(1, 4).sum()", 11),
        ("List: $a.box.values()", "List: [9,[1,null,1]]"),
        ("$a.name.urlEncode()", "%20Ann%20Lee"),
    ],
)
def test_heym_values(text, value):
    assert render(HEYM.value(text), {"input": DATA}) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${msg.n}${vars.unit}", "7C"),
        ("${msg.missing.deeper}|${nobody}", "|"),
        ("${site} ${metadata['site']} ${msgType}", "north north T"),
        ("${msg.missing ?? 'none}'}", "none}"),
        ("${len(msg.items) > 2 && msg.name contains 'Lee' ? upper(msg.first) : nil}", "ANN"),
        ("${msg.n in [7, 8]} ${msg.n not in [7]} ${!msg.n}", "true false false"),
        ("${msg.first > 3} ${2 ** 3 ** 2} ${-2 ** 2}", "false 512 -4"),
        ("{${msg?.items[1:2]}}", '{[{"id":1}]}'),
    ],
)
def test_rulego_text(text, value):
    scope = {"input": {"msg": DATA, "metadata": {"site": "north"}, "type": "T"}}
    assert render(text_template(RULEGO.split(text)), scope) == value


@SEEDED
@given(AWKWARD, AWKWARD, AWKWARD)
def test_plain_text_stays_plain_beside_an_expression(before, value, after):
    assert render(plain(before), {}) == before
    assert render(joined([before, INPUT, after]), {"input": value}) == before + value + after


@SEEDED
@given(AWKWARD, AWKWARD)
def test_data_cannot_break_or_extend_a_json_template(written, value):
    pieces = [f'{{"quoted": {json.dumps(written)[:-1]}', INPUT, '", "bare": [', INPUT, "]}"]
    arguments = json_template(pieces, text_template, Code.template)
    assert render(arguments, {"input": value}) == {"quoted": written + value, "bare": [value]}


def _applied(parts):
    (left, a), (symbol, function, level), (right, b) = parts
    bracket = lambda source, own, needed: source if own >= needed else f"({source})"  # noqa: E731
    return (f"{bracket(*left, level)} {symbol} {bracket(*right, level + 1)}", level), function(a, b)


OPERATORS = [
    *(("||", lambda a, b: a or b, 0), ("&&", lambda a, b: a and b, 1)),
    *(("+", operator.add, 2), ("-", operator.sub, 2), ("*", operator.mul, 3)),
]
LEAVES = st.sampled_from([(("$a.n", 9), 7), (("$a.items[1].id", 9), 1), (("-3", 9), -3), (("0", 9), 0)])
SUMS = st.recursive(
    LEAVES, lambda inner: st.tuples(inner, st.sampled_from(OPERATORS), inner).map(_applied), max_leaves=8
)


@SEEDED
@given(SUMS)
def test_operators_keep_their_precedence(case):
    (source, _), value = case
    assert render(HEYM.condition(source).template(), {"input": DATA}) == value


TOKENS = [
    *"()[]{}.,:?!-+*/<'\"\\ $1",
    "$a",
    "$a.n",
    "msg",
    ".items",
    ".map(",
    "'item.id'",
    "len(",
    "??",
    " in ",
    "${",
    "not ",
]


@settings(SEEDED, max_examples=400)
@given(st.lists(st.sampled_from(TOKENS), max_size=9).map("".join))
def test_any_text_is_refused_or_gives_a_valid_template(text):
    for translate in (HEYM.argument, lambda text: text_template(RULEGO.split(f"${{{text}}}"))):
        with suppress(UnsupportedError):
            for _, source in texts(translate(text)):
                assert not uses_data(source) or {name for name, _ in template(source).reads} <= {"input"}
                with suppress(ChainstayError):
                    render(source, {"input": DATA})


@pytest.mark.parametrize("text", ["(" * 5000, "!" * 5000, "1 ** " * 5000, "1 ? 1 : " * 5000, "$a" + ".indexOf(1)" * 99])
def test_a_runaway_expression_is_refused(text):
    with pytest.raises(UnsupportedError, match=r"too deeply|limit"):
        HEYM.condition(text)
