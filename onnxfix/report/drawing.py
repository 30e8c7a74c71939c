"""Lays out a few nodes in rows, for the HTML report's drawings of a rewrite and of the copies."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onnxfix.findings import SketchNode, Transfer

BOX_HEIGHT = 22
_ROW_HEIGHT, _GAP, _LETTER_WIDTH, _PADDING = 40, 14, 7, 16
_MOST_NODES = 16
LANE_HEIGHT, _LANE_TITLE, _MOST_CROSSINGS = 56, 48, 12


class Box(NamedTuple):
    label: str
    x: float  # of its centre
    y: float  # of its top
    width: float


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    edges: list[str]  # SVG paths


def draw(nodes: Sequence[SketchNode]) -> Drawing:
    if len(nodes) > _MOST_NODES:  # too many to follow, so the tail becomes one box
        rest = nodes[_MOST_NODES - 1 :]
        commonest = ", ".join(op for op, _ in Counter(node.op for node in rest).most_common(2))
        reads = tuple(name for node in rest for name in node.inputs)
        nodes = [*nodes[: _MOST_NODES - 1], SketchNode(f"{len(rest)} more: {commonest}, ...", reads, ())]
    producers: dict[str, int] = {}
    depths: list[int] = []
    links = set()
    for index, node in enumerate(nodes):
        parents = {producers[name] for name in node.inputs if name in producers}
        depths.append(max((depths[parent] + 1 for parent in parents), default=0))
        links |= {(parent, index) for parent in parents}
        producers |= dict.fromkeys(node.outputs, index)

    rows = defaultdict(list)
    for index, depth in enumerate(depths):
        rows[depth].append(index)
    widths = [_LETTER_WIDTH * len(node.op) + _PADDING for node in nodes]
    spans = {depth: sum(widths[index] + _GAP for index in row) - _GAP for depth, row in rows.items()}
    width = max(spans.values(), default=0) + 8 * _GAP  # room for edges that bend around a row
    boxes = {}
    for depth, row in rows.items():
        left = (width - spans[depth]) / 2
        for index in row:
            boxes[index] = Box(nodes[index].op, left + widths[index] / 2, depth * _ROW_HEIGHT + 1, widths[index])
            left += widths[index] + _GAP
    edges = [_edge(boxes[parent], boxes[child]) for parent, child in sorted(links)]
    return Drawing(width, (len(rows) - 1) * _ROW_HEIGHT + BOX_HEIGHT + 2, list(boxes.values()), edges)


class Lanes(NamedTuple):
    """The CPU above, the GPU below, and an arrow for each kind of copy."""

    width: float
    boxes: list[Box]
    arrows: list[tuple[str, Box, str]]  # an SVG path, its caption, and the values
    left_out: int


def lanes(copies: Sequence[Transfer]) -> Lanes:
    kinds = defaultdict(list)
    for copy in copies:
        readers = copy.readers[0] + ", ..." * (len(copy.readers) > 1)
        kinds[copy.source or "input", readers, copy.to_device].append(copy.value)
    shown = list(kinds.items())[:_MOST_CROSSINGS]
    boxes, arrows, left = [], [], float(_LANE_TITLE)
    upper, lower = ((lane + 0.5) * LANE_HEIGHT - BOX_HEIGHT / 2 for lane in range(2))
    for (source, readers, to_device), values in shown:
        width = _LETTER_WIDTH * max(len(source), len(readers), 6) + _PADDING
        x, left = left + width / 2, left + width + _GAP
        top, bottom = (source, readers) if to_device else (readers, source)
        boxes += [Box(top, x, upper, width), Box(bottom, x, lower, width)]
        start, end = (upper + BOX_HEIGHT, lower)[:: 1 if to_device else -1]
        back = end + (-7 if to_device else 7)
        path = f"M{x},{start} V{end} M{x - 4},{back} L{x},{end} L{x + 4},{back}"
        arrows.append((path, Box(str(len(values)), x + _GAP, LANE_HEIGHT - 4, 0), ", ".join(values)))
    return Lanes(max(left, 8 * _LANE_TITLE), boxes, arrows, len(copies) - sum(len(values) for _, values in shown))


def _edge(start: Box, end: Box) -> str:
    if end.y - start.y <= _ROW_HEIGHT:
        return f"M{start.x},{start.y + BOX_HEIGHT} L{end.x},{end.y}"
    side = 1 if start.x >= end.x else -1
    (x1, y1), (x2, y2) = ((box.x + side * box.width / 2, box.y + BOX_HEIGHT / 2) for box in (start, end))
    bend = max(side * x1, side * x2) * side + side * 4 * _GAP
    return f"M{x1},{y1} C{bend},{y1} {bend},{y2} {x2},{y2}"
