"""What the products' agent nodes share, as fields of a native `agent`."""

from chainstay.formats.foreign.code import Code, constant, keyed, listed, loose
from chainstay.formats.foreign.parts import Part


def effort(written: Part) -> str | None:
    return written.choice("low", "medium", "high", "xhigh", "max") if written else None


def user_message(content: Code) -> Code:
    return keyed({"role": constant("user"), "content": content})


def image_blocks(addresses: list[Code]) -> Code:
    """A content block for each URL or `data:` URL. An empty address adds none."""
    return listed([_image(address) for address in addresses]).pipe("select | list")


def _image(address: Code) -> Code:
    text = f"{address.pipe('string | trim'):a}"
    inline = f"{{'type': 'base64', 'media_type': {text}[5:].split(';')[0], 'data': {text}.split(',')[-1]}}"
    source = f"{inline} if {text}.startswith('data:') else {{'type': 'url', 'url': {text}}}"
    return loose(f"{{'type': 'image', 'source': ({source})}} if {text} else none")
