"""The table of readers: one for each operator, from its inputs to its outputs in the IR."""

from nnweave_tflite.read.call import Reader
from nnweave_tflite.read.operators import (
    audio,
    blocks,
    circle,
    control,
    creation,
    detection,
    elementwise,
    indexing,
    lstm,
    mediapipe,
    movement,
    products,
    recurrent,
    reductions,
    signal,
    spatial,
    text,
)

BUILTIN: dict[str, Reader] = {
    name: reader
    for family in (
        *(blocks, circle, control, creation, detection, elementwise, indexing, lstm),
        *(movement, products, recurrent, reductions, signal, spatial, text),
    )
    for name, reader in family.READERS.items()
}

CUSTOM: dict[str, Reader] = {
    **audio.READERS,
    **mediapipe.READERS,
    "TFLite_Detection_PostProcess": detection.detection_postprocess,
}
