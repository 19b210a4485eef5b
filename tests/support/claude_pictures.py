"""Real images, as a tool returns them."""

import base64
import random
from io import BytesIO

from PIL import Image


def picture(width=8, height=8, kind="PNG", *, label=None, noise=False, mode="RGB"):
    """An MCP `image` block. Noise does not compress, so it takes three bytes for each pixel."""
    size = width, height
    image = (
        Image.frombytes(mode, size, random.Random(1).randbytes(width * height * 3)) if noise else Image.new(mode, size)
    )
    image.save(buffer := BytesIO(), kind)
    data = base64.b64encode(buffer.getvalue()).decode()
    return {"type": "image", "mimeType": label or f"image/{kind.lower()}", "data": data}
