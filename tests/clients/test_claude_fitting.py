"""Whatever tools return, the request that carries it keeps the API's rules."""

import base64
import json
from io import BytesIO

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from chainstay.clients.claude.fitting import fit_results, room_in
from chainstay.clients.claude.tools import tool_result
from tests.support.claude_pictures import picture
from tests.support.claude_rules import Rejected, check_block, check_size, leaves


def text(words):
    return {"type": "text", "text": words}


def converse(*turns, model="claude-sonnet-5-6", opening="Go.", **limit):
    """The request after these turns, each a list of results, and the blocks of its last results."""
    body = {"model": model, "max_tokens": 32_000, "messages": [{"role": "user", "content": opening}]}
    for turn in turns:
        fitted = fit_results([tool_result("id", content) for content in turn], room_in(body, 0), **limit)
        body["messages"].append({"role": "user", "content": fitted})
        for block in fitted:
            check_block(block)
    check_size(body)
    assert len(json.dumps(body, ensure_ascii=False).encode()) <= 32_000_000
    return body, [result["content"] for result in fitted]


def images_in(body):
    return [block["source"] for block in leaves(body) if block["type"] == "image"]


def test_a_result_that_fits_is_unchanged():
    image = picture()
    content = [text("x" * 49_999), image, text("y")]
    assert converse([content])[1] == [tool_result("id", content)["content"]]


def test_a_long_result_is_cut_to_the_limit_over_all_its_blocks_and_claude_is_told():
    _, [[first, second, note]] = converse([[text("a" * 30_000), text("é" * 6_000_000), text("c")]])
    assert (first["text"], second["text"]) == ("a" * 30_000, "é" * 20_000)
    assert "the first 50,000 of its 6,030,001 characters" in note["text"]


def test_a_cut_leaves_no_blank_block_and_no_half_of_a_character():
    assert len(converse([[text("   word")]], limit=2)[1][0]) == 1
    assert converse([[text("cut \ud83d")]])[1] == [[text("cut \ufffd")]]


@pytest.mark.parametrize("letter", ["a", "語", "😀"])
def test_long_results_share_the_context_window_and_short_ones_stay_whole(letter):
    turn = [[text(letter * 50_000)]] * 30 + [[text("id 7")]]
    _, results = converse(turn, model="claude-haiku-4-5")
    lengths = [len(content[0]["text"]) for content in results[:-1]]
    assert (results[-1], max(lengths) - min(lengths) < 5, min(lengths) > 1000) == ([text("id 7")], True, True)


def test_the_apis_own_count_says_how_full_the_conversation_is():
    body = {"model": "claude-haiku-4-5", "max_tokens": 4000, "messages": []}
    [result] = fit_results([tool_result("id", [text("a" * 9000)])], room_in(body, 195_000))
    assert 500 < len(result["content"][0]["text"]) < 1000


@pytest.mark.parametrize(
    ("block", "kind", "size"),
    [
        (picture(kind="JPEG", label="image/png"), "jpeg", (8, 8)),
        (picture(kind="WEBP", label="application/octet-stream"), "webp", (8, 8)),
        (picture(kind="BMP"), "png", (8, 8)),
        (picture(kind="TIFF", mode="CMYK"), "png", (8, 8)),
        (picture(100, 10_000, mode="P"), "png", (20, 2000)),
        (picture(4000, 40, "JPEG"), "jpeg", (2000, 20)),
        (picture() | {"data": f"data:image/png;base64,{picture()['data'].rstrip('=')}\n"}, "png", (8, 8)),
        ({"type": "resource", "resource": {"blob": picture()["data"], "mimeType": "image/x-png"}}, "png", (8, 8)),
    ],
)
def test_an_image_goes_as_what_it_is_and_at_a_size_that_is_allowed(block, kind, size):
    [source] = images_in(converse([[block]])[0])
    assert (source["media_type"], Image.open(BytesIO(base64.b64decode(source["data"]))).size) == (f"image/{kind}", size)


def test_an_image_over_five_megabytes_is_compressed():
    assert [each["media_type"] for each in images_in(converse([[picture(1400, 1400, noise=True)]])[0])] == [
        "image/jpeg"
    ]


@pytest.mark.parametrize("data", ["", "aGk=", "not base64 é", picture(99, 99, noise=True)["data"][:2000]])
def test_what_is_no_image_is_named_and_left_out(data):
    _, [[note]] = converse([[picture() | {"data": data}]])
    assert "1 of this result's images cannot be shown: the data is damaged" in note["text"]


def test_images_are_counted_over_the_whole_conversation():
    body, [content] = converse(*[[[picture()] * 40]] * 3)
    assert len(images_in(body)) == 100
    assert "20 of this result's images cannot be shown: the conversation has no room" in content[-1]["text"]


def test_a_large_image_in_the_prompt_lowers_the_count():
    opening = tool_result("id", [picture(3000, 8)])["content"]
    assert len(images_in(converse([[picture()] * 30], opening=opening)[0])) == 20


def test_images_leave_room_in_the_request_for_text():
    heavy = picture(1100, 1100, noise=True)
    body, results = converse([[heavy] * 4], [[heavy] * 4], [[text("a" * 50_000)]])
    assert (len(images_in(body)), results) == (4, [[text("a" * 50_000)]])


BLOCKS = st.one_of(
    st.builds(
        lambda piece, times: text(piece * times), st.text(" \n\0a語😀\ud83d", max_size=3), st.integers(0, 40_000)
    ),
    st.sampled_from([picture(), picture(2100, 2), picture(label="image/gif"), picture() | {"data": "aGk="}]),
    st.dictionaries(st.sampled_from(["type", "text", "data", "resource"]), st.sampled_from(["image", "text", 1, None])),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(BLOCKS, max_size=5), min_size=1, max_size=8), st.integers(1, 200_000))
def test_any_results_make_a_request_that_is_accepted(turn, limit):
    _, results = converse(turn, model="claude-haiku-4-5", limit=limit)
    assert len(results) == len(turn)
    assert all(results)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([picture()] * 101, "too many images"),
        ([picture(8001, 1)], "8000 pixels"),
        ([picture(2001, 1)] * 21, "2000 pixels"),
        ([picture(label="image/gif")], "does not match"),
        ([picture() | {"data": "aGk="}], "Could not process"),
        ([text("a" * 3_100_000)], "prompt is too long"),
    ],
)
def test_the_stand_in_refuses_results_that_were_not_fitted(content, words):
    with pytest.raises(Rejected, match=words):
        check_size(
            {"model": "claude-sonnet-5-6", "messages": [{"role": "user", "content": [tool_result("", content)]}]}
        )
