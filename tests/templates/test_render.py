import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.errors import ChainstayError
from chainstay.flow.fields import seconds
from chainstay.templates.render import condition, literal, render, render_url, template
from chainstay.templates.sandbox import ENVIRONMENT

SCOPE = {
    "result": {"items": [1, None], "text": "1234", "empty": None, "nested": {"é": True}},
    "previous": None,
    ENVIRONMENT: lambda name, default: {"HOST": "http://h:1"}.get(name, default),
}
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
PIECES = "{{ }} {% %} ${ } {# result . items [ ] ( ) 0 9 ' | ~ * ** + % if else for in endfor set = range none , : - x"
fragments = st.lists(st.sampled_from([*PIECES.split(), " ", "\n", "join", "int", "__class__"]), max_size=14).map(
    "".join
)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ result.items }}", [1, None]),
        ("{{ result.text }}", "1234"),
        ("{{ result.text | int + 1 }}", 1235),
        ("{{ result.items }} {{ result.nested }}[{{ result.empty }}]", '[1,null] {"é":true}[]'),
        ("{{ 'a' ~ result.empty ~ true }}", "atrue"),
        ("{{ result.empty | default('none given') }}", "none given"),
        ("{{ result.nope.deeper | default(3) }}", 3),
        ("{{ result.empty | upper }}", None),
        ("{{ result.nested.keys() }}", ["é"]),
        ("{{ result.items | select | list }}", [1]),
        ("{{ previous.next.cursor }}", None),
        ("{{ 1 if false }}", None),
        ("{% for item in result.items %}{{ loop.index }}={{ item }};{% endfor %}", "1=1;2=;"),
        ("${HOST}/${PORT:-80} {{ '${HOST}' }} $5 {#fff}", "http://h:1/80 ${HOST} $5 {#fff}"),
        ("{{ result.text }}\n", "1234\n"),
    ],
)
def test_values(source, expected):
    assert render(source, SCOPE) == expected


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("{{ result.itms }}", "Did you mean 'items'? Known keys: items, text, empty, nested."),
        ("{{ [result.keys] }}", "no key 'keys'"),
        ("{{ result.empty.x }}", "in null"),
        ("{{ result.items[5] }}", "a list of 2"),
        ("{{ 'abc' | int }}", "'abc' is not a number"),
        ("{{ result.__class__ }}", "no key '__class__'"),
        ("{{ [1] | random }}", "No filter named 'random'"),
        ("{% macro a() %}{% endmacro %}", "only `if`, `for`"),
    ],
)
def test_errors_say_what_is_there(source, said):
    with pytest.raises(ChainstayError) as caught:
        render(source, SCOPE)
    assert caught.value.code == "template" and said in caught.value.message


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ 9**(9**9) }}",
        "{{ [[0] * 1000000] * 1000000 }}",
        "{{ ('a' * 100000) | replace('a', 'b' * 100000) }}",
        "{% set r = range(99999) | list %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='ab') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ ([range(99999) | list] * 999999) | map('sum') | list }}",
        "{{ ([[0] * 999999] * 999999) | sum(start=[]) }}",
    ],
)
def test_a_runaway_is_refused(source, monkeypatch):
    monkeypatch.setattr("chainstay.limits.TEMPLATE_SECONDS", 0.2)
    with pytest.raises(ChainstayError) as caught:
        render(source, SCOPE)
    assert caught.value.code in ("too_large", "template")


@pytest.mark.parametrize("source", ["{{ result.text }}", "{{ 1 }} == 1", "{{ result.empty }}"])
def test_a_condition_must_give_true_or_false(source):
    with pytest.raises(ChainstayError, match="not true or false"):
        condition(source, SCOPE)


def test_data_in_a_url_stays_one_value():
    assert render_url("${HOST}/a/{{ x }}?q={{ x }}", SCOPE | {"x": "b/../c&d=#"}) == (
        "http://h:1/a/b%2F..%2Fc%26d%3D%23?q=b%2F..%2Fc%26d%3D%23"
    )
    with pytest.raises(ChainstayError, match="would change"):
        render_url("${HOST}/a/{{ x }}/b", SCOPE | {"x": ".."})


@seeded
@given(json_values | fragments)
def test_data_is_never_evaluated(data):
    assert render({"a": ["{{ data }}", "{{ [data][0] }}"]}, SCOPE | {"data": data}) == {"a": [data, data]}


@seeded
@given(fragments)
def test_a_literal_gives_its_text(text):
    assert render(literal(text), SCOPE) == text


@seeded
@given(fragments | fragments.map(lambda text: f"{{{{ {text} }}}}"))
def test_any_source_renders_or_fails_with_a_code(source):
    try:
        assert isinstance(template(source).reads, frozenset)
        render(source, SCOPE)
    except ChainstayError as error:
        assert error.code in ("template", "too_large")


@seeded
@given(st.integers(0, 999), st.sampled_from([("ms", 0.001), ("s", 1), ("m", 60), ("h", 3600), ("d", 86400)]))
def test_durations(amount, unit):
    assert seconds(f"{amount}{unit[0]}") == seconds(amount * unit[1]) == amount * unit[1]


@pytest.mark.parametrize("written", ["soon", "-1", -1, True, None, "1y", "", float("nan"), 1e99])
def test_what_is_not_a_duration(written):
    with pytest.raises(ValueError, match="not a duration"):
        seconds(written)
