"""The gRPC service of `inference.proto`, read from its descriptor set.

It has a pool of its own, because generated stubs would clash with those of any v2 client in the same process, and
would tie us to one release of protobuf.
"""

from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

DESCRIPTOR_SET = Path(__file__).with_name("inference.binpb")
SERVICE = "inference.GRPCInferenceService"

_pool = DescriptorPool()
_pool.Add(*FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()).file)
_methods = _pool.FindServiceByName(SERVICE).methods

# Each call's message classes, by the call's name.
REQUESTS: dict[str, Any] = {method.name: GetMessageClass(method.input_type) for method in _methods}
RESPONSES: dict[str, Any] = {method.name: GetMessageClass(method.output_type) for method in _methods}
