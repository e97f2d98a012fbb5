"""The part of ONNX's protobuf schema that the importer reads.

Importing the `onnx` package takes several times as long as loading a typical model, so the fields
are declared here and parsed by protobuf itself. Undeclared fields survive serialisation, which lets
any message be handed to `onnx` when it is needed. A test holds this table to onnx's own.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from nnweave.errors import ModelError

Proto: TypeAlias = Any
"""A message of the classes below, or the same message of the `onnx` package."""

# Each field is "type name number". A type may end in * (repeated) or ? (presence matters).
MESSAGES = {
    "ModelProto": (
        "int64 ir_version 1, bytes producer_name 2, bytes domain 4, int64? model_version 5,"
        "bytes doc_string 6, GraphProto graph 7, OperatorSetIdProto* opset_import 8,"
        "Property* metadata_props 14, FunctionProto* functions 25"
    ),
    "Property": "bytes key 1, bytes value 2",  # text in any encoding must not stop a load
    "OperatorSetIdProto": "string domain 1, int64 version 2",
    "FunctionProto": (
        "string name 1, string* input 4, string* output 5, string* attribute 6, NodeProto* node 7,"
        "OperatorSetIdProto* opset_import 9, string domain 10, AttributeProto* attribute_proto 11,"
        "string overload 13"
    ),
    "GraphProto": (
        "NodeProto* node 1, TensorProto* initializer 5, ValueInfoProto* input 11,"
        "ValueInfoProto* output 12, ValueInfoProto* value_info 13,"
        "SparseTensorProto* sparse_initializer 15, bytes name 2, bytes doc_string 10"
    ),
    "NodeProto": (
        "string* input 1, string* output 2, string name 3, string op_type 4,"
        "AttributeProto* attribute 5, string domain 7, string overload 8"
    ),
    "AttributeProto": (
        "string name 1, float f 2, int64 i 3, bytes s 4, TensorProto t 5, GraphProto g 6,"
        "float* floats 7, int64* ints 8, bytes* strings 9, int32 type 20, string ref_attr_name 21,"
        "SparseTensorProto sparse_tensor 22"
    ),
    "TensorProto": (
        "int64* dims 1, int32 data_type 2, float* float_data 4, int32* int32_data 5,"
        "string* string_data 6, int64* int64_data 7, string name 8, bytes raw_data 9,"
        "double* double_data 10, uint64* uint64_data 11, StringStringEntryProto* external_data 13,"
        "int32 data_location 14"
    ),
    "SparseTensorProto": "TensorProto values 1, TensorProto indices 2, int64* dims 3",
    "StringStringEntryProto": "string key 1, string value 2",
    "ValueInfoProto": "string name 1, TypeProto type 2",
    "TypeProto": (
        "Tensor tensor_type 1, Sequence sequence_type 4, Map map_type 5, Optional optional_type 9"
    ),
    "Sequence": "TypeProto elem_type 1",
    "Map": "int32 key_type 1, TypeProto value_type 2",
    "Optional": "TypeProto elem_type 1",
    "Tensor": "int32 elem_type 1, TensorShapeProto shape 2",
    "TensorShapeProto": "Dimension* dim 1",
    "Dimension": "int64? dim_value 1, string dim_param 2, bytes denotation 3",
}


@cache
def _pool() -> Any:
    # proto3 rejects names that are not UTF-8, where proto2 would return them as bytes.
    file = descriptor_pb2.FileDescriptorProto(name="onnx.proto", syntax="proto3")
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for marked, name, number in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if "*" in marked else field.LABEL_OPTIONAL
            if (kind := marked.rstrip("*?")) in MESSAGES:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if "?" in marked:
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


def parse_model(data: bytes | memoryview) -> Proto:
    try:
        model = message_class("ModelProto").FromString(data)
    except DecodeError as error:
        raise ModelError(f"the ONNX file is cut short or damaged ({error})") from error
    if not model.HasField("graph"):
        raise ModelError("the ONNX file holds no graph; it may be cut short")
    return model


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opsets_of(proto: Proto) -> dict[str, int]:
    """The operator sets that a model or function imports."""
    return {standard_domain(entry.domain): entry.version for entry in proto.opset_import}


def operator_name(node: Proto) -> str:
    """`Conv`, or `com.microsoft.Attention` outside the standard domain."""
    domain = standard_domain(node.domain)
    return f"{domain}.{node.op_type}" if domain else str(node.op_type)


def subgraphs(node: Proto) -> Iterator[tuple[str, Proto]]:
    return (
        (attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g")
    )
