"""The messages of `inference.GRPCInferenceService`, with Triton's field numbers and only the fields that we use.

They are built here, in a pool of their own, because generated stubs would clash with those of any v2 client in the
same process, and would tie us to one release of protobuf.
"""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

_ENUMS = {
    "DataType": {"TYPE_INVALID": 0, "TYPE_UINT8": 2, "TYPE_FP32": 11},
    "Format": {"FORMAT_NONE": 0, "FORMAT_NHWC": 1},
}
# Each field is `number name type`, with [] after the type where it repeats. On the wire, a map is a repeated pair.
_MESSAGES = {
    "Empty": "",
    "ModelRequest": "1 name string, 2 version string",
    "Live": "1 live bool",
    "Ready": "1 ready bool",
    "ServerMetadata": "1 name string, 2 version string, 3 extensions string[]",
    "TensorMetadata": "1 name string, 2 datatype string, 3 shape int64[]",
    "ModelMetadata": "1 name string, 2 versions string[], 3 platform string, 4 inputs TensorMetadata[], "
    "5 outputs TensorMetadata[]",
    "Value": "2 int64_param int64, 5 uint64_param uint64",
    "Parameter": "1 key string, 2 value Value",
    "Contents": "4 uint_contents uint32[], 8 bytes_contents bytes[]",
    "Tensor": "1 name string, 2 datatype string, 3 shape int64[], 5 contents Contents",
    "RequestedOutput": "1 name string, 2 parameters Parameter[]",
    "InferRequest": "1 model_name string, 2 model_version string, 3 id string, 5 inputs Tensor[], "
    "6 outputs RequestedOutput[], 7 raw_input_contents bytes[]",
    "InferResponse": "1 model_name string, 2 model_version string, 3 id string, 5 outputs Tensor[], "
    "6 raw_output_contents bytes[]",
    "StreamResponse": "1 error_message string, 2 infer_response InferResponse",
    "ConfigInput": "1 name string, 2 data_type DataType, 3 format Format, 4 dims int64[]",
    "ConfigOutput": "1 name string, 2 data_type DataType, 3 dims int64[]",
    "Config": "1 name string, 2 platform string, 4 max_batch_size int32, 5 input ConfigInput[], "
    "6 output ConfigOutput[], 11 dynamic_batching Empty, 17 backend string",
    "ConfigResponse": "1 config Config",
    "IndexRequest": "2 ready bool",
    "IndexEntry": "1 name string, 2 version string, 3 state string, 4 reason string",
    "IndexResponse": "1 models IndexEntry[]",
}


def _describe(name: str, fields: str) -> DescriptorProto:
    message = DescriptorProto(name=name)
    for number, field_name, kind in (field.split() for field in fields.split(",") if field):
        field = message.field.add(name=field_name, number=int(number))
        field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
        kind = kind.removesuffix("[]")
        if kind in _MESSAGES or kind in _ENUMS:
            field.type, field.type_name = field.TYPE_ENUM if kind in _ENUMS else field.TYPE_MESSAGE, f".{kind}"
        else:
            field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    return message


def _build() -> dict[str, Any]:
    file = FileDescriptorProto(name="v2.proto", syntax="proto3")
    file.message_type.extend(_describe(name, fields) for name, fields in _MESSAGES.items())
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for value, number in values.items():
            enum.value.add(name=value, number=number)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


MESSAGES = _build()
