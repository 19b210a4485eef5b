"""Makes the image in a tool's result one that Claude's API accepts, whatever its label claims."""

import base64
from io import BytesIO
from typing import TYPE_CHECKING

from chainstay import limits
from chainstay.clients.claude.reply import Json

if TYPE_CHECKING:
    from PIL.Image import Image

# The API takes 8,000 pixels a side, but only this many in a request with over 20 images.
_LONGEST_SIDE = 2000
_MOST_PIXELS = 80_000_000  # Decoding takes four bytes for each.
_ACCEPTED = ("JPEG", "PNG", "GIF", "WEBP")
# Pillow reads some other formats by running a program, which a tool's result must not cause.
_READ = (*_ACCEPTED, "BMP", "TIFF")


def acceptable(block: Json) -> Json | None:
    """An `image` block under its true type, and scaled down if need be. None if it holds no readable image."""
    try:
        content = base64.b64decode(block["source"]["data"].rpartition("base64,")[2] + "==")
        image = _open(content)
        if image.width * image.height > _MOST_PIXELS:
            return None
        image.load()
        kind = image.format
        if kind not in _ACCEPTED or max(image.size) > _LONGEST_SIDE or _is_heavy(content):
            kind, content = _smaller(image)
    except Exception:  # Pillow's decoders raise errors of many kinds on damaged data.
        return None
    source = {"type": "base64", "media_type": f"image/{kind.lower()}", "data": base64.b64encode(content).decode()}
    return None if _is_heavy(content) else {"type": "image", "source": source}


def is_small(block: Json) -> bool:
    """Whether an `image` block is known to suit a request with many images. One given by its URL is not."""
    try:
        return max(_open(base64.b64decode(block["source"]["data"])).size) <= _LONGEST_SIDE
    except Exception:
        return False


def _open(content: bytes) -> "Image":
    from PIL import Image

    return Image.open(BytesIO(content), formats=_READ)


def _is_heavy(content: bytes) -> bool:
    return (len(content) + 2) // 3 * 4 > limits.CLAUDE_IMAGE_BYTES


def _smaller(image: "Image") -> tuple[str, bytes]:
    """PNG keeps a screenshot's text sharp. A photograph fits only as JPEG."""
    from PIL import ImageOps

    is_photograph = image.format in ("JPEG", "MPO")
    image = ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    if not is_photograph and not _is_heavy(content := _saved(image, "PNG")):
        return "PNG", content
    return "JPEG", _saved(image.convert("RGB"), "JPEG")


def _saved(image: "Image", kind: str) -> bytes:
    buffer = BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()
