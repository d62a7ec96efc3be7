"""A plan as SVG: a box for each stage, in columns by depth, with arrows for what crosses.

It is styled by attributes alone, so that it can stand inside a page that forbids inline styles.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from hetero.scheduler.plan import CALLER, Crossing, Plan, Stage, Worker, device_label

_MARGIN, _PADDING, _LINE, _CHARACTER, _SPACING = 16, 12, 17, 7.3, 28
_MOST_LINES, _MOST_CHARACTERS = 8, 44
_INK, _FAINT, _CAST, _SLOWEST = "#1f2937", "#5b6472", "#9a4b00", "#c81e1e"
# Fill and outline.
_CALLER_COLOURS = "#f3f4f6", "#9ca3af"
_CPU_COLOURS = "#dbeafe", "#2563eb"
_GPU_COLOURS = "#dcfce7", "#15803d"


@dataclass(frozen=True)
class _Line:
    text: str
    colour: str = _INK
    bold: bool = False

    @property
    def shown(self) -> str:
        too_long = len(self.text) > _MOST_CHARACTERS
        return self.text[: _MOST_CHARACTERS - 1] + "…" if too_long else self.text


@dataclass
class _Box:
    column: int
    lines: list[_Line]
    colours: tuple[str, str]
    is_fallback: bool = False
    is_slowest: bool = False
    left: float = 0
    top: float = 0
    width: float = 0

    @property
    def height(self) -> float:
        return len(self.lines) * _LINE + 2 * _PADDING

    @property
    def middle(self) -> float:
        return self.top + self.height / 2


@dataclass
class _Arrow:
    source: _Box
    target: _Box
    lines: list[_Line]
    # An arrow that skips a column runs below the boxes, at a height of its own.
    lane: float | None = None
    label_top: float = 0


def to_svg(plan: Plan, timings: Mapping[int, float] | None = None, pace: int | None = None) -> str:
    """`timings` are seconds by stage index. The stage that sets the `pace` is marked as slowest.

    By default that is the one with the longest time.
    """
    timings = timings or {}
    slowest = max(timings, key=timings.__getitem__, default=None) if pace is None else pace
    workers = {worker.name: worker for worker in plan.workers}
    stages = [
        _stage_box(stage, workers[stage.worker], timings.get(stage.index), stage.index == slowest)
        for stage in plan.stages
    ]
    start = _Box(0, [_Line("caller", bold=True), _Line("inputs", _FAINT)], _CALLER_COLOURS)
    end = _Box(stages[-1].column + 1, [start.lines[0], _Line("outputs", _FAINT)], _CALLER_COLOURS)
    between = defaultdict(list)
    for crossing in plan.crossings:
        between[crossing.source, crossing.target].append(crossing)
    arrows = [
        _Arrow(
            start if source == CALLER else stages[source],
            end if target == CALLER else stages[target],
            _arrow_lines(crossings),
        )
        for (source, target), crossings in between.items()
    ]
    parts = [_part_box(stage, each) for stage in plan.stages for each in plan.called_by(stage)]
    boxes = [start, *stages, *parts, end]
    width, height = _lay_out(boxes, arrows)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" '
            f'height="{height}" viewBox="0 0 {width} {height}" font-size="12" '
            'font-family="ui-monospace, Menlo, Consolas, monospace">',
            f"<title>Pipeline {escape(plan.name)}</title>",
            f'<rect width="{width}" height="{height}" rx="8" fill="#ffffff"/>',
            *map(_draw_path, arrows),
            *(element for arrow in arrows for element in _draw_label(arrow)),
            *(element for box in boxes for element in _draw_box(box)),
            "</svg>",
        ]
    )


def _stage_box(stage: Stage, worker: Worker, seconds: float | None, is_slowest: bool) -> _Box:
    box = _worker_box(f"stage {stage.index}", stage, worker, stage.modules)
    if seconds is not None:
        time = f"{seconds * 1000:,.2f} ms"
        box.lines.append(_Line(f"{time}, slowest", _SLOWEST, True) if is_slowest else _Line(time))
    box.is_slowest = is_slowest
    return box


def _part_box(stage: Stage, worker: Worker) -> _Box:
    """It stands below the stage that calls it."""
    return _worker_box(f"stage {stage.index} calls", stage, worker, worker.modules)


def _worker_box(title: str, stage: Stage, worker: Worker, modules: Sequence[str]) -> _Box:
    replicas = f" ×{len(worker.replicas)}" if len(worker.replicas) > 1 else ""
    lines = [
        _Line(f"{title}: {worker.name}{replicas}", bold=True),
        _Line(f"on {device_label(worker)}", _FAINT),
        *_abridged([_Line(name) for name in modules]),
    ]
    colours = _CPU_COLOURS if worker.declared_device == "cpu" else _GPU_COLOURS
    return _Box(stage.depth + 1, lines, colours, worker.device != worker.declared_device)


def _arrow_lines(crossings: Sequence[Crossing]) -> list[_Line]:
    lines = []
    for crossing in crossings:
        lines.append(_Line(crossing.value))
        if crossing.cast:
            lines.append(_Line(crossing.cast, _CAST))
    return [*_abridged(lines), _Line(crossings[0].link or "same worker", _FAINT)]


def _abridged(lines: list[_Line]) -> list[_Line]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[: _MOST_LINES - 1], _Line(f"and {len(lines) - _MOST_LINES + 1} more", _FAINT)]


def _text_width(lines: Sequence[_Line]) -> float:
    return max(len(line.shown) for line in lines) * _CHARACTER + 2 * _PADDING


def _lay_out(boxes: Sequence[_Box], arrows: Sequence[_Arrow]) -> tuple[int, int]:
    """Give every box and lane its place, and return the size of the whole."""
    columns = defaultdict(list)
    for box in boxes:
        columns[box.column].append(box)
    short = [arrow for arrow in arrows if arrow.target.column == arrow.source.column + 1]
    gap_after: dict[int, float] = defaultdict(lambda: 2 * _SPACING)
    for arrow in short:
        index = arrow.source.column
        gap_after[index] = max(gap_after[index], _text_width(arrow.lines) + _PADDING)
    heights = {
        index: sum(box.height + _SPACING for box in column) - _SPACING
        for index, column in columns.items()
    }
    tallest = max([*heights.values(), *(2 * len(arrow.lines) * _LINE for arrow in short)])

    left: float = _MARGIN
    for index, column in columns.items():
        width = max(_text_width(box.lines) for box in column)
        top = _MARGIN + (tallest - heights[index]) / 2
        for box in column:
            box.left, box.top, box.width = left, top, width
            top += box.height + _SPACING
        left += width + gap_after[index]
    bottom = max(_MARGIN + tallest, _place_labels(short))
    for arrow in arrows:
        if arrow.target.column > arrow.source.column + 1:
            arrow.label_top = bottom + _PADDING
            bottom += len(arrow.lines) * _LINE + _PADDING
            arrow.lane = bottom - _LINE
    return round(boxes[-1].left + boxes[-1].width + _MARGIN), round(bottom + _MARGIN)


def _place_labels(arrows: Sequence[_Arrow]) -> float:
    """Values and casts stand above the arrow and its link below, or lower if that place is taken.

    Returns where the lowest label ends.
    """
    taken_to: dict[int, float] = defaultdict(float)
    for arrow in sorted(arrows, key=lambda arrow: arrow.source.middle + arrow.target.middle):
        halfway = (arrow.source.middle + arrow.target.middle) / 2
        gap = arrow.source.column
        arrow.label_top = max(halfway - (len(arrow.lines) - 1) * _LINE, taken_to[gap])
        taken_to[gap] = arrow.label_top + len(arrow.lines) * _LINE
    return max(taken_to.values(), default=0)


def _curve(left: float, start: float, right: float, end: float) -> str:
    half = (left + right) / 2
    return f"C{half:.0f},{start:.0f} {half:.0f},{end:.0f} {right:.0f},{end:.0f}"


def _draw_path(arrow: _Arrow) -> str:
    left, start = arrow.source.left + arrow.source.width, arrow.source.middle
    right, end = arrow.target.left - 8, arrow.target.middle
    if arrow.lane is None:
        route = _curve(left, start, right, end)
    else:
        down = _curve(left, start, left + _SPACING, arrow.lane)
        route = f"{down} H{right - _SPACING:.0f} {_curve(right - _SPACING, arrow.lane, right, end)}"
    return (
        f'<path d="M{left:.0f},{start:.0f} {route}" fill="none" stroke="{_FAINT}"/>'
        f'<path d="M{right:.0f},{end - 4:.0f} l8,4 l-8,4 z" fill="{_FAINT}"/>'
    )


def _draw_label(arrow: _Arrow) -> Iterator[str]:
    centre = (arrow.source.left + arrow.source.width + arrow.target.left) / 2
    yield '<g text-anchor="middle" stroke="#ffffff" stroke-width="4" paint-order="stroke">'
    yield from _draw_lines(arrow.lines, centre, arrow.label_top)
    yield "</g>"


def _draw_box(box: _Box) -> Iterator[str]:
    fill, outline = box.colours
    dashes = ' stroke-dasharray="6 3"' if box.is_fallback else ""
    yield (
        f'<rect x="{box.left:.0f}" y="{box.top:.0f}" width="{box.width:.0f}" '
        f'height="{box.height:.0f}" rx="8" fill="{fill}" '
        f'stroke="{_SLOWEST if box.is_slowest else outline}" '
        f'stroke-width="{3 if box.is_slowest else 1.5}"{dashes}/>'
    )
    yield from _draw_lines(box.lines, box.left + _PADDING, box.top + _PADDING)


def _draw_lines(lines: Sequence[_Line], x: float, top: float) -> Iterator[str]:
    for index, line in enumerate(lines):
        weight = ' font-weight="bold"' if line.bold else ""
        yield (
            f'<text x="{x:.0f}" y="{top + index * _LINE + 12:.0f}" fill="{line.colour}"{weight}>'
            f"{escape(line.shown)}</text>"
        )
