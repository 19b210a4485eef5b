from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.secrets.redaction import Redactor
from chainstay.secrets.spellings import Spellings

WORDS = st.text("abé", min_size=6, max_size=9)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(WORDS, min_size=1), st.lists(WORDS), st.sampled_from([0, 500]))
def test_the_same_are_found_among_few_and_among_many(known, others, more):
    spellings, text = Spellings(), "".join([*others, min(known)])
    for each in (*known, *(f"other-{number}" for number in range(more))):
        spellings.add(each.encode(), each)
    assert spellings.found_in(text.encode()) == {each for each in known if each in text}


def test_a_token_for_each_row_is_redacted_in_text_and_in_data():
    secrets = Redactor()
    for number in range(1000):
        secrets.keep(f"k7Qp2-xV9m{number}Lz41Rt")
    assert secrets.redact("a k7Qp2-xV9m7Lz41Rt, k7Qp2-xV9m777Lz41Rt") == "a [redacted], [redacted]"
    assert secrets.clean_text("k7Qp2-xV9m999Lz41Rt k7Qp2-xV9m1000Lz41Rt") == "[redacted] k7Qp2-xV9m1000Lz41Rt"
