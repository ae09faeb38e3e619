"""Adding to a claim in the API server's binary format.

The server keeps a driver's opaque parameters as the bytes that it was sent, and compares them as such. Any write in
JSON formats them anew, and is then refused for changing an immutable field. In protobuf they pass through untouched,
and a message that is appended to another is merged into it, so only the envelope has to be rebuilt.

The field numbers are those of Kubernetes' `generated.proto` files. `extended` checks the envelope and the metadata
against what the claim's JSON says, and the caller checks in the reply that the addition has arrived.
"""

from moorage.kubernetes.plugins.dra.objects import Consumer, ResourceClaim
from moorage.model.errors import MoorageError

CONTENT_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"

_VARINT, _LENGTH_DELIMITED = 0, 2
_ENVELOPE_OBJECT = 2
_CLAIM_METADATA, _CLAIM_STATUS = 1, 3
_METADATA_UID, _METADATA_RESOURCE_VERSION, _METADATA_FINALIZERS = 5, 6, 14
_STATUS_RESERVED_FOR = 2
_CONSUMER_RESOURCE, _CONSUMER_NAME, _CONSUMER_UID = 3, 4, 5


def finalizer(name: str) -> bytes:
    return _field(_CLAIM_METADATA, _field(_METADATA_FINALIZERS, name.encode()))


def reservation(consumer: Consumer) -> bytes:
    texts = {_CONSUMER_RESOURCE: consumer.resource, _CONSUMER_NAME: consumer.name, _CONSUMER_UID: consumer.uid}
    entry = b"".join(_field(number, text.encode()) for number, text in texts.items())
    return _field(_CLAIM_STATUS, _field(_STATUS_RESERVED_FOR, entry))


def extended(stored: bytes, claim: ResourceClaim, addition: bytes) -> bytes:
    """The claim as the server sent it, with the addition, to replace only `claim`'s version. Raises MoorageError."""
    try:
        envelope = _fields(stored.removeprefix(_MAGIC))
        metadata = _fields(_fields(envelope[_ENVELOPE_OBJECT])[_CLAIM_METADATA])
        is_claim = metadata[_METADATA_UID] == claim.metadata.uid.encode() and metadata[_METADATA_RESOURCE_VERSION]
    except (LookupError, ValueError):
        is_claim = False
    if not (is_claim and stored.startswith(_MAGIC)):
        raise MoorageError(f"the API server's protobuf for claim {claim.key} is not that claim in a known layout")
    version = _field(_CLAIM_METADATA, _field(_METADATA_RESOURCE_VERSION, claim.metadata.resource_version.encode()))
    envelope[_ENVELOPE_OBJECT] += addition + version
    return _MAGIC + b"".join(_field(number, content) for number, content in envelope.items())


def _fields(message: bytes) -> dict[int, bytes]:
    """The last value of each length-delimited field. Raises IndexError or ValueError."""
    fields, position = {}, 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        size, position = _read_varint(message, position)
        if tag & 7 == _LENGTH_DELIMITED and position + size <= len(message):
            fields[tag >> 3] = message[position : position + size]
            position += size
        elif tag & 7 != _VARINT:
            raise ValueError("a field is truncated, or has an unexpected wire type")
    return fields


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (message[position] & 0x7F) << shift
        shift, position = shift + 7, position + 1
        if message[position - 1] < 0x80:
            return value, position


def _field(number: int, content: bytes) -> bytes:
    head, size = [number << 3 | _LENGTH_DELIMITED], len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content
