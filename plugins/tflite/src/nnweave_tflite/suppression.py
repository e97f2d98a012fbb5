"""Non-maximum suppression in NumPy, alone and as the last step of an SSD detector.

It stands apart from the readers so that a cached model can run without importing them.
"""

import numpy as np

from nnweave.ir import Array, TensorType, float32, int32
from nnweave.lazy import dataclass

_CODES, _SCORES = 0, 1
_CANDIDATES_PER_ROUND = 64  # one round settles ten detections of SSD MobileNet on ordinary photos


def _overlaps(first: Array, second: Array) -> Array:
    """Intersection over union of each pair of boxes. Boxes are columns of `y0, x0, y1, x1`."""
    sides = np.minimum(first[2:, :, None], second[2:, None])
    sides -= np.maximum(first[:2, :, None], second[:2, None])
    np.maximum(sides, 0, out=sides)
    shared = sides[0] * sides[1]
    first_area, second_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    union = first_area[:, None] + second_area - shared
    return np.asarray(shared / np.maximum(union, np.finfo(float32).tiny))


@dataclass(frozen=True)
class Options:
    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False


@dataclass(frozen=True)
class PostProcess:
    """Decodes only the boxes that it has to look at. Tensors may be quantized, as `types` say."""

    options: Options
    types: tuple[TensorType, TensorType]
    """Of the box encodings and the scores."""
    divisors: Array

    def __call__(self, codes: Array, scores: Array, anchors: Array, best: Array) -> list[Array]:
        options = self.options
        scores = scores[0, :, -options.num_classes :]
        with np.errstate(all="ignore"):
            if options.use_regular_nms:
                boxes, rows, classes = self._by_class(codes[0], scores, anchors)
            else:
                rows, boxes = self._suppress(codes[0], best[0], anchors, options.max_detections)
                ranked = np.argsort(_descending(scores[rows]), kind="stable")
                classes = ranked[:, : options.max_classes_per_detection]
        count, each = classes.shape
        slots = options.max_detections, options.max_classes_per_detection
        outputs = [np.zeros((*slots, *tail), float32) for tail in ((4,), (), ())]
        values = boxes.T[:, None], classes, self._real(scores[rows[:, None], classes], _SCORES)
        for output, value in zip(outputs, values, strict=True):
            if options.use_regular_nms:
                output.reshape(-1, 1, *output.shape[2:])[:count] = value
            else:
                output[:count, :each] = value
        return [*(y.reshape(1, -1, *y.shape[2:]) for y in outputs), np.array([count], float32)]

    def _by_class(self, codes: Array, scores: Array, anchors: Array) -> tuple[Array, Array, Array]:
        limit = self.options.max_detections
        each = min(limit, self.options.detections_per_class)
        found = [self._suppress(codes, column, anchors, each) for column in scores.T]
        rows, boxes = (np.concatenate(part, axis=-1) for part in zip(*found, strict=True))
        classes = np.repeat(np.arange(len(found)), [len(kept) for kept, _ in found])
        order = np.argsort(_descending(scores[rows, classes]), kind="stable")[:limit]
        return boxes[:, order], rows[order], classes[order, None]

    def _suppress(
        self, codes: Array, scores: Array, anchors: Array, limit: int
    ) -> tuple[Array, Array]:
        """The rows that greedy suppression keeps, and their boxes."""
        order = np.argsort(_descending(scores), kind="stable")
        kept = order[:0]
        boxes = np.empty((4, 0), float32)
        for start in range(0, len(order), _CANDIDATES_PER_ROUND):
            rows = order[start : start + _CANDIDATES_PER_ROUND]
            rows = rows[self._real(scores[rows], _SCORES) >= self.options.nms_score_threshold]
            if not (limit and len(rows)):
                break
            candidates = self._decode(codes[rows, :4], anchors[rows])
            boxes = np.concatenate([boxes, candidates], axis=1)
            clashes = _overlaps(boxes, candidates) > self.options.nms_iou_threshold
            chosen = list(range(len(kept)))
            blocked = np.asarray(clashes[: len(kept)].any(axis=0))
            for place, row in enumerate(clashes[len(kept) :]):
                if not blocked[place]:
                    chosen.append(len(kept) + place)
                    if len(chosen) == limit:
                        break
                    blocked |= row
            kept = np.concatenate([kept, rows])[chosen]
            boxes = boxes[:, chosen]
            if len(kept) >= limit:
                break
        return kept, boxes

    def _decode(self, codes: Array, anchors: Array) -> Array:
        codes, anchors = (self._real(codes, _CODES) / self.divisors).T, anchors.T
        centres = codes[:2] * anchors[2:] + anchors[:2]
        halves = 0.5 * np.exp(codes[2:]) * anchors[2:]
        return np.concatenate([centres - halves, centres + halves])

    def _real(self, data: Array, position: int) -> Array:
        quant = self.types[position].quant
        return (data - np.float32(quant.zero_point)) * quant.scale if quant else data


def _descending(scores: Array) -> Array:
    """Keys that sort from the highest score."""
    return -scores if scores.dtype.kind == "f" else ~scores


def soft_suppress(
    boxes: Array, scores: Array, limit: Array, overlap: Array, threshold: Array, sigma: Array
) -> list[Array]:
    """Each box that is taken removes those that overlap it much, and lowers the others' scores."""
    corners = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4).T
    indices = np.zeros(int(limit), int32)
    taken_scores = np.zeros(int(limit), float32)
    count = 0
    rows = np.flatnonzero(scores > threshold)
    scores = scores[rows]
    with np.errstate(all="ignore"):
        while count < limit and rows.size:
            best = scores.argmax()
            indices[count] = rows[best]
            taken_scores[count] = scores[best]
            count += 1
            shared = _overlaps(corners[:, rows[best], None], corners[:, rows])[0]
            if sigma > 0:
                scores = scores * np.exp(-0.5 / sigma * shared * shared)
            alive = (shared < overlap) & (scores > threshold)
            alive[best] = False
            rows = rows[alive]
            scores = scores[alive]
    return [indices, taken_scores, np.array(count, int32)]
