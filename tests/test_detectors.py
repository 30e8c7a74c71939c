"""Non-maximum suppression moves between runtimes, at a real detector's size too."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_same, ops, parse, repaired, run

REAL = {"images": 1, "count": 8400, "classes": 80, "most": 100}
SMALL = {"images": 2, "count": 40, "classes": 3, "most": 12}


def detections(images, count, classes, box_classes=(), **_):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (images, count, *box_classes, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(20, 50, corners.shape)], axis=-1)
    scores = rng.permutation(images * count * classes).reshape(images, count, classes) / (images * count * classes)
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


def plugin(feeds, most, **settings):
    listed = ", ".join(f"{name} = {value}" for name, value in {"max_output_boxes": most, **settings}.items())
    boxes, scores = (list(feeds[name].shape) for name in ("boxes", "scores"))
    return parse(
        f"""g (float{boxes} boxes, float{scores} scores)
        => (int32[n, 1] count, float[n, {most}, 4] b, float[n, {most}] s, int32[n, {most}] c) {{
            count, b, s, c = TRT.EfficientNMS_TRT<{listed}>(boxes, scores) }}""",
        opset=12,
        TRT=1,
    )


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def greedily(feeds, most, score_threshold, iou_threshold, **settings):
    """The plugin's algorithm, as its documentation and kernel give it."""
    boxes, scores = feeds["boxes"], feeds["scores"]
    if settings.get("box_coding"):
        boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)
    scores = 1 / (1 + np.exp(-scores)) if settings.get("score_activation") else scores
    boxes = np.broadcast_to(boxes if boxes.ndim == 4 else boxes[:, :, None], (*scores.shape, 4))
    count, kept_boxes = np.zeros((len(scores), 1), np.int32), np.zeros((len(scores), most, 4), np.float32)
    kept_scores, labels = np.zeros((len(scores), most), np.float32), np.zeros((len(scores), most), np.int32)
    for image, own in enumerate(scores):
        for at, label in zip(*np.unravel_index(np.argsort(-own, axis=None), own.shape), strict=True):
            if own[at, label] < score_threshold or (found := count[image, 0]) == most:
                break
            rivals = kept_boxes[image, :found][(labels[image, :found] == label) | bool(settings.get("class_agnostic"))]
            is_hidden = any(overlap(boxes[image, at, label], rival) >= iou_threshold for rival in rivals)
            if not is_hidden and label != settings.get("background_class"):
                kept_boxes[image, found], kept_scores[image, found] = boxes[image, at, label], own[at, label]
                labels[image, found], count[image] = label, found + 1
    return [count, kept_boxes, kept_scores, labels]


@pytest.mark.parametrize("target", ["cpu@1.17", "tensorrt"])
@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        (REAL, {}),
        (SMALL, {}),
        (SMALL, {"score_threshold": 2.0}),
        (SMALL, {"score_threshold": 0.95}),
        (SMALL, {"class_agnostic": 1}),
        (SMALL, {"background_class": 1}),
        (SMALL, {"box_coding": 1}),
        (SMALL, {"score_activation": 1, "score_threshold": 0.7}),
        (SMALL | {"box_classes": [3]}, {}),
    ],
    ids=str,
)
def test_the_plugin_in_standard_operators(sizes, settings, target):
    feeds, settings = detections(**sizes), {"score_threshold": 0.25, "iou_threshold": 0.3} | settings
    model = repaired(plugin(feeds, sizes["most"], **settings), target)
    assert ("NonMaxSuppression" in ops(model)) == (target != "tensorrt")
    assert_same(run(model, feeds, optimize=True), greedily(feeds, sizes["most"], **settings))


def test_the_plugins_thresholds_are_inclusive():
    feeds = {
        "boxes": np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]]),
        "scores": np.float32([[[1], [0.7], [0.5]]]),
    }
    model = repaired(plugin(feeds, 3, score_threshold=0.5, iou_threshold=0.5), "cpu")
    assert run(model, feeds)[2].tolist() == [[1, 0.5, 0]]


def test_a_plugin_that_the_user_has_stays():
    model = plugin(detections(**SMALL), 5)
    result = onnxfix.repair(model, target="tensorrt", custom_ops=["TRT::EfficientNMS_TRT"], verify=False)
    assert result.ok and "EfficientNMS_TRT" in ops(result.model)
