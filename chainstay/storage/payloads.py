"""How Chainstay's data crosses Temporal: typed, encrypted if there is a key, and in the blob store when large."""

import dataclasses
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, Self, get_args

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    DefaultPayloadConverter,
    ExternalStorage,
    FailureConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)
from temporalio.exceptions import ApplicationError

from chainstay.errors import Code
from chainstay.json_values import digest
from chainstay.protocol.record import Message
from chainstay.storage.blobs import Blobs, run_folder
from chainstay.storage.cipher import Cipher

_EXPECTED = set(get_args(Code)) - {"internal"}
_ENCODING = b"binary/chainstay-encrypted"


class _Codec(PayloadCodec):
    """Plain payloads pass through, so that the stock CLI can still start and decide runs."""

    def __init__(self, cipher: Cipher, inner: PayloadCodec | None) -> None:
        self._cipher = cipher
        self._inner = inner

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        if self._inner:
            payloads = await self._inner.encode(payloads)
        if not self._cipher:
            return list(payloads)
        return [
            Payload(metadata={"encoding": _ENCODING}, data=self._cipher.seal(p.SerializeToString())) for p in payloads
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        opened = [
            Payload.FromString(self._cipher.open(p.data)) if p.metadata.get("encoding") == _ENCODING else p
            for p in payloads
        ]
        return await self._inner.decode(opened) if self._inner else opened


class _Driver(StorageDriver):
    """Lets the Temporal SDK keep a large payload as a blob."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def name(self) -> str:
        return "chainstay"

    async def store(self, context: StorageDriverStoreContext, payloads: Sequence[Payload]) -> list[StorageDriverClaim]:
        owner = (context.target.id if context.target else None) or ""
        await self._blobs.put(f"{run_folder(owner)}/payloads/owner", owner.encode())  # Tells `prune` whose they are.
        claims = []
        for payload in payloads:
            content = payload.SerializeToString()
            key = f"{run_folder(owner)}/payloads/{digest(content)}"
            await self._blobs.put(key, content)
            claims.append(StorageDriverClaim(claim_data={"key": key}))
        return claims

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        return await self._blobs.load_all([claim.claim_data["key"] for claim in claims], Payload.FromString)


def _is_ours(value: Any) -> bool:
    return isinstance(value, Message) or (isinstance(value, list) and len(value) == 1 and _is_ours(value[0]))


class _SharedConverter(PydanticPayloadConverter):
    """With external storage the SDK builds a converter for each payload: a tenth of a short run's cost."""

    built = PydanticPayloadConverter()

    def __init__(self) -> None:
        vars(self).update(vars(self.built))

    def with_context(self, context: SerializationContext) -> Self:
        return self


def _payload_converter(base: type[PayloadConverter]) -> type[PayloadConverter]:
    if base in (DefaultPayloadConverter, PydanticPayloadConverter):
        return _SharedConverter
    ours = _SharedConverter.built

    # A subclass, so that it keeps whatever else the owner's does, such as taking a serialization context.
    class Converter(base):  # type: ignore[valid-type,misc]
        """Chainstay's messages go through pydantic, and the owner's values through the owner's converter."""

        def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
            theirs: Any = super()
            return [(ours if _is_ours(value) else theirs).to_payloads([value])[0] for value in values]

        def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
            values: list[Any] = []
            for payload, hint in zip(payloads, chain(type_hints or (), repeat(None)), strict=False):
                converter: Any = ours if isinstance(hint, type(Message)) and issubclass(hint, Message) else super()
                values += converter.from_payloads([payload], [hint] if hint else None)
            return values

    return Converter


def _failure_converter(base: type[FailureConverter]) -> type[FailureConverter]:
    class Converter(base):  # type: ignore[valid-type,misc]
        """An expected failure shows no stack trace, in Temporal's CLI and UI either."""

        def to_failure(self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure) -> None:
            if isinstance(exception, ApplicationError) and exception.type in _EXPECTED:
                exception.__traceback__ = None
            super().to_failure(exception, payload_converter, failure)

    return Converter


def data_converter(blobs: Blobs, base: DataConverter | None = None) -> DataConverter:
    """Adds what Chainstay needs to a converter, keeping what its owner has customised."""
    base = base or DataConverter.default
    return dataclasses.replace(
        base,
        payload_converter_class=_payload_converter(base.payload_converter_class),
        payload_codec=(None if blobs.cipher else base.payload_codec) or _Codec(blobs.cipher, base.payload_codec),
        failure_converter_class=_failure_converter(
            DefaultFailureConverterWithEncodedAttributes if blobs.cipher else base.failure_converter_class
        ),
        external_storage=base.external_storage or ExternalStorage([_Driver(blobs)], payload_size_threshold=512 * 1024),
    )
