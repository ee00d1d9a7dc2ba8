"""Apart from `downloads`, so that the fuzzer needs no TensorFlow."""

import flatbuffers
import numpy as np


def tflite_metadata(mean, std):
    """By the field numbers of TensorFlow's `metadata_schema.fbs`."""
    builder = flatbuffers.Builder()

    def table(offsets, small=()):
        builder.StartObject(8)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, value in small:
            builder.PrependUint8Slot(field, value, 0)
        return builder.EndObject()

    def one(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    numbers = table(
        {at: builder.CreateNumpyVector(np.float32([each])) for at, each in enumerate((mean, std))}
    )
    image = table({4: one(table({1: numbers}, [(0, 1)]))})
    scores = table({6: one(table({0: builder.CreateString("names_en.txt")}, [(2, 2)]))})
    builder.Finish(table({3: one(table({2: one(image), 3: one(scores)}))}), b"M001")
    return bytes(builder.Output())
