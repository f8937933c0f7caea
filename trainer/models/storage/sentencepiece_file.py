"""Prepares SentencePiece's tokenizer.model for a release. llama.cpp reads it for Gemma, Mistral and Llama 2."""

from google.protobuf import descriptor_pb2, message, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# By message, the numbers of the fields that hold no part of the vocabulary: the paths that its trainer read and wrote,
# and samples of its corpus.
_PRIVATE_FIELDS = {"Model": (4,), "Trainer": (1, 2), "Normalizer": (6,)}
# The fields of a model that hold the other two messages.
_PARTS = {2: "Trainer", 3: "Normalizer", 5: "Normalizer"}


def without_private_fields(content: bytes) -> bytes | None:
    """Returns the file without local paths and samples of text, or None if it is not SentencePiece's."""
    model = _model_class()()
    try:
        model.ParseFromString(content)
    except message.DecodeError:
        return None
    parts = [getattr(model, f"field_{number}") for number in _PARTS if model.HasField(f"field_{number}")]
    for part in (model, *parts):
        for number in _PRIVATE_FIELDS[part.DESCRIPTOR.name]:
            part.ClearField(f"field_{number}")
    return model.SerializeToString() if parts else None


def _model_class() -> type[message.Message]:
    """Returns a message class that declares only the fields above. Protobuf keeps all others as they are."""
    schema = descriptor_pb2.FileDescriptorProto(name="usertune_sentencepiece.proto")
    for name, numbers in _PRIVATE_FIELDS.items():
        fields = schema.message_type.add(name=name).field
        for number in numbers:
            fields.add(name=f"field_{number}", number=number, type=_Field.TYPE_BYTES, label=_Field.LABEL_REPEATED)
    model_fields = schema.message_type[0].field
    for number, name in _PARTS.items():
        model_fields.add(name=f"field_{number}", number=number, type=_Field.TYPE_MESSAGE, type_name=name)
    return message_factory.GetMessages([schema])["Model"]
