"""Sample messages of `fw.connect`, derived from their types: every tag, field and literal value."""

from itertools import cycle, islice

import msgspec
from msgspec import inspect as types

from forkwright.protocol import leases, operations

# Release 3c6590a had other Python names for the last two.
MESSAGE_TYPES = {
    "command": leases.Command,
    "session options": operations.SessionOptions,
    "operation": operations.Operation,
    "events": getattr(leases, "EventBatch", None) or leases.News,
    "server info": getattr(leases, "ServerInfo", None) or leases.Terms,
}
SCALARS = {
    types.AnyType: [{"any": [1, None]}],
    types.BoolType: [True, False],
    types.FloatType: [0.5],
    types.IntType: [3],
    types.NoneType: [None],
    types.RawType: [{}],
    types.StrType: ["thé"],
}


def encoded_samples():
    encoded = {}
    for kind, message_type in MESSAGE_TYPES.items():
        messages = [round_trip(sample, kind) for sample in samples(types.type_info(message_type))]
        encoded[kind] = [each for index, each in enumerate(messages) if each not in messages[:index]]
    return encoded


def round_trip(message, kind):
    """Decode JSON data into the installed version's structs, and encode those again."""
    decoded = msgspec.json.decode(msgspec.json.encode(message), type=MESSAGE_TYPES[kind])
    return msgspec.json.decode(msgspec.json.encode(decoded))


def samples(info):
    """JSON values of a type, which between them take every alternative of its unions."""
    match info:
        case types.UnionType():
            return [sample for alternative in info.types for sample in samples(alternative)]
        case types.LiteralType():
            return list(info.values)
        case types.ListType() | types.VarTupleType():
            return [[sample] for sample in samples(info.item_type)]
        case types.TupleType():
            return rows(info.item_types)
        case types.DictType():
            return [{str(key): value} for key, value in rows([info.key_type, info.value_type])]
        case types.StructType(array_like=True):
            return rows([field.type for field in info.fields])
        case types.StructType():
            return struct_samples(info)
    return SCALARS[type(info)]


def struct_samples(info):
    """Samples with every field, and one with only the required fields."""
    tag = {info.tag_field: info.tag} if info.tag else {}
    names = [field.encode_name for field in info.fields]
    full = [tag | dict(zip(names, row, strict=True)) for row in rows([field.type for field in info.fields])]
    least = tag | {field.encode_name: samples(field.type)[0] for field in info.fields if field.required}
    return [*full, least]


def rows(infos):
    """As few combinations as will hold every sample of each type."""
    columns = [samples(info) for info in infos]
    count = max(map(len, columns), default=0)
    return [list(row) for row in islice(zip(*map(cycle, columns), strict=False), count)]
