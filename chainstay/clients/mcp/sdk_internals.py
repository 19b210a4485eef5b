"""All that we take from the SDK's private modules, which have no public counterpart. Check them at each upgrade."""

from mcp.client._message_kind import MESSAGE_KIND_EXTENSION
from mcp.shared._httpx_utils import next_request_within_origin, stream_within_origin
from mcp.shared._per_request_error import PerRequestError

__all__ = ["MESSAGE_KIND_EXTENSION", "PerRequestError", "next_request_within_origin", "stream_within_origin"]
