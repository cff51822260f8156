"""A sentencepiece model as a protobuf message, with the fields that xlm reads or changes.

sentencepiece ships generated code for this, but that refuses to load under a protobuf older than
the one that generated it, and other packages often hold protobuf back. protobuf keeps the fields
that are not declared here, and writes them out again.
"""

import functools
from typing import Any

_SCHEMA = """
name: "model.proto"
message_type {
  name: "ModelProto"
  field { name: "pieces" number: 1 type_name: "SentencePiece" label: LABEL_REPEATED }
  field { name: "trainer_spec" number: 2 type_name: "TrainerSpec" }
  field { name: "normalizer_spec" number: 3 type_name: "NormalizerSpec" }
  field { name: "self_test_data" number: 4 type: TYPE_BYTES }
  nested_type {
    name: "SentencePiece"
    field { name: "piece" number: 1 type: TYPE_STRING }
    field { name: "score" number: 2 type: TYPE_FLOAT }
    field { name: "type" number: 3 type_name: "Type" }
    enum_type {
      name: "Type"
      value { name: "NORMAL" number: 1 }
      value { name: "UNKNOWN" number: 2 }
      value { name: "CONTROL" number: 3 }
      value { name: "USER_DEFINED" number: 4 }
      value { name: "UNUSED" number: 5 }
      value { name: "BYTE" number: 6 }
    }
  }
}
message_type {
  name: "TrainerSpec"
  field { name: "model_type" number: 3 type_name: "ModelType" }
  field { name: "treat_whitespace_as_suffix" number: 24 type: TYPE_BOOL }
  enum_type {
    name: "ModelType"
    value { name: "UNIGRAM" number: 1 }
    value { name: "BPE" number: 2 }
    value { name: "WORD" number: 3 }
    value { name: "CHAR" number: 4 }
  }
}
message_type {
  name: "NormalizerSpec"
  field { name: "precompiled_charsmap" number: 2 type: TYPE_BYTES }
  field { name: "add_dummy_prefix" number: 3 type: TYPE_BOOL default_value: "true" }
  field { name: "remove_extra_whitespaces" number: 4 type: TYPE_BOOL default_value: "true" }
  field { name: "escape_whitespaces" number: 5 type: TYPE_BOOL default_value: "true" }
}
"""


def parse_model(model: bytes) -> Any:
    return _message_class().FromString(model)


@functools.cache
def _message_class() -> Any:
    # These are slow to import, and seldom needed.
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["ModelProto"]
