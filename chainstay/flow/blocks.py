"""What the content blocks of a tool's answer come to."""

from typing import Any

from chainstay.exact_json import parsed_or_text

Block = dict[str, Any]


def texts_of(blocks: list[Block]) -> list[str]:
    return [block["text"] for block in blocks if block.get("type") == "text"]


def readable(blocks: list[Block]) -> list[str]:
    """The texts, with those of embedded resources."""
    found = (block.get("resource") if block.get("type") == "resource" else block for block in blocks)
    return [each["text"] for each in found if isinstance(each, dict) and isinstance(each.get("text"), str)]


def text_value(blocks: list[Block]) -> Any:
    """The text, parsed if it is JSON. Several blocks give a list, which is how servers often send one."""
    texts = texts_of(blocks)
    values = [parsed_or_text(text) for text in texts]
    if len(values) < 2:
        return values[0] if values else None
    whole = parsed_or_text("\n".join(texts))  # One document may have been cut into blocks.
    return values if isinstance(whole, str) else whole


def beyond(result: Any, blocks: list[Block]) -> list[Block]:
    """The blocks that the result does not hold: files, images, links, and text beside structured content."""
    texts = texts_of(blocks)
    said = text_value(blocks) if texts else result
    # SDKs wrap a value that is no object under one key, and send a list as one block for each item.
    held = [result, *(result.values() if isinstance(result, dict) and len(result) == 1 else ())]
    if any(form in held for form in (said, [said], texts, "\n".join(texts))):
        return [block for block in blocks if block.get("type") != "text"]
    return [
        block
        for block in blocks
        if block.get("type") != "text" or not (block["text"] in held or parsed_or_text(block["text"]) in held)
    ]
