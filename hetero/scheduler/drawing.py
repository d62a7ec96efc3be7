"""A plan as SVG: a box for each stage, from top to bottom, with arrows for what crosses.

It is styled by attributes alone, so that it can stand inside a page that forbids inline styles.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from hetero.scheduler.plan import CALLER, Crossing, Plan, Worker, device_label

_MARGIN, _PADDING, _LINE, _CHARACTER = 8, 10, 18, 7.3
_BOX_WIDTH = 290
_STEM = 18  # from a box's left edge to its arrow
_LANE, _ALL_LANES = 9, 45  # arrows that pass a box run in lanes on its left
_INK, _FAINT, _CAST, _SLOWEST = "#1f2937", "#5b6472", "#9a4b00", "#c81e1e"
# Fill and outline.
_CALLER_COLOURS = "#f3f4f6", "#9ca3af"
_CPU_COLOURS = "#dbeafe", "#2563eb"
_GPU_COLOURS = "#dcfce7", "#15803d"


def to_svg(
    plan: Plan,
    timings: Mapping[int, float] | None = None,
    pace: int | None = None,
    *,
    narrow: bool = False,
) -> str:
    """`timings` are seconds by stage index. The stage that sets the `pace` is marked as slowest.

    By default that is the one with the longest time. A `narrow` drawing fits a phone: it breaks
    long names into lines, where any other grows wider.
    """
    if timings and pace is None:
        pace = max(timings, key=timings.__getitem__)
    drawing = _draw(plan, timings, pace, _BOX_WIDTH)
    if drawing.shortfall and not narrow:
        drawing = _draw(plan, timings, pace, _BOX_WIDTH + math.ceil(drawing.shortfall))
    width, height = drawing.right + _MARGIN, drawing.y + _MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" '
            f'height="{height}" viewBox="0 0 {width} {height}" font-size="12" '
            'font-family="ui-monospace, Menlo, Consolas, monospace">',
            f"<title>Pipeline {escape(plan.name)}</title>",
            f'<rect width="{width}" height="{height}" rx="8" fill="#ffffff"/>',
            *drawing.shapes,
            *drawing.texts,
            "</svg>",
        ]
    )


def _draw(
    plan: Plan, timings: Mapping[int, float] | None, pace: int | None, box_width: int
) -> "_Drawing":
    """A box's row is its stage's index. The caller has the row before them, and the one after."""
    end = len(plan.stages)
    arriving: dict[int, dict[int, list[Crossing]]] = defaultdict(lambda: defaultdict(list))
    for crossing in sorted(plan.crossings, key=lambda crossing: -crossing.source):
        target = end if crossing.target == CALLER else crossing.target
        arriving[target][crossing.source].append(crossing)
    drawing = _Drawing(box_width, _lanes(arriving))
    workers = {worker.name: worker for worker in plan.workers}
    drawing.caller(CALLER, "inputs")
    for stage in plan.stages:
        drawing.arrows(stage.index, arriving[stage.index])
        top, worker = drawing.y, workers[stage.worker]
        drawing.worker(f"stage {stage.index}", worker, stage.modules)
        if timings is not None:
            drawing.timing(timings.get(stage.index), stage.index == pace)
        drawing.outline(top, worker, is_slowest=stage.index == pace)
        drawing.bottoms[stage.index] = drawing.y
        for part in plan.called_by(stage):
            drawing.part(f"stage {stage.index} calls", part)
    drawing.arrows(end, arriving[end])
    drawing.caller(end, "outputs")
    return drawing


def _lanes(arriving: Mapping[int, Mapping[int, object]]) -> dict[int, int]:
    """For each row whose arrows pass a box, a lane that is free until the last of them ends."""
    ends = {s: row for row in sorted(arriving) for s in arriving[row] if row > s + 1}
    lanes: dict[int, int] = {}
    for source in sorted(ends, reverse=True):
        taken = {lane for later, lane in lanes.items() if later < ends[source]}
        lanes[source] = min(set(range(len(taken) + 1)) - taken)
    return lanes


class _Drawing:
    """Each method adds to its bottom, at `y`. `shortfall` is the most width that a text lacked."""

    def __init__(self, box_width: int, lanes: Mapping[int, int]) -> None:
        count = len(set(lanes.values()))
        gutter = min(count * _LANE, _ALL_LANES)
        self.left = _MARGIN + gutter
        self.right = self.left + box_width
        self.y = _MARGIN
        self.shortfall = 0.0
        self.shapes: list[str] = []
        self.texts: list[str] = []
        self.bottoms: dict[int, int] = {}
        self._lanes = {row: self.left - gutter * (lane + 1) / count for row, lane in lanes.items()}

    def caller(self, row: int, role: str) -> None:
        top = self.y
        self.y += _PADDING // 2
        self._write([f"caller: {role}"], self.left, bold=True)
        self.y += _PADDING // 2
        self._rectangle(self.left, top, *_CALLER_COLOURS)
        self.bottoms[row] = self.y

    def worker(self, title: str, worker: Worker, modules: Sequence[str], indent: int = 0) -> None:
        left = self.left + indent
        replicas = f" ×{len(worker.replicas)}" if len(worker.replicas) > 1 else ""
        self.y += _PADDING
        self._write([f"{title}: {worker.name}{replicas}"], left, bold=True)
        self._write([f"on {device_label(worker)}"], left, _FAINT)
        self._write(modules, left)

    def timing(self, seconds: float | None, is_slowest: bool) -> None:
        if seconds is None:
            self._write(["no call has ended lately"], self.left, _FAINT)
        elif is_slowest:
            self._write([f"{seconds * 1000:,.2f} ms, slowest"], self.left, _SLOWEST, bold=True)
        else:
            self._write([f"{seconds * 1000:,.2f} ms"], self.left, bold=True)

    def outline(self, top: int, worker: Worker, indent: int = 0, is_slowest: bool = False) -> None:
        fill, colour = _CPU_COLOURS if worker.declared_device == "cpu" else _GPU_COLOURS
        dashes = ' stroke-dasharray="6 3"' if worker.device != worker.declared_device else ""
        self.y += _PADDING
        self._rectangle(self.left + indent, top, fill, _SLOWEST if is_slowest else colour, dashes)

    def part(self, title: str, worker: Worker) -> None:
        """It hangs below the stage that calls it, beside that one's arrow."""
        self._path(f"M{self.left + 3 * _STEM},{self.y} v{_PADDING}")
        top = self.y = self.y + _PADDING
        self.worker(title, worker, worker.modules, 2 * _STEM)
        self.outline(top, worker, 2 * _STEM)

    def arrows(self, row: int, by_source: Mapping[int, Sequence[Crossing]]) -> None:
        """All that enter a row's box join one stem, each beside the words for what it carries."""
        stem, stem_top = self.left + _STEM, None
        for source, crossings in by_source.items():
            self.y += _PADDING // 2
            link: str = crossings[0].link or "same worker"
            if source == row - 1:
                stem_top = self.bottoms[source]
            else:
                start, joint = self.bottoms[source] - _PADDING, self.y + _LINE // 2
                lane = self._lanes[source]
                self._path(f"M{self.left},{start} H{lane:.1f} V{joint} H{stem - 6} q6,0 6,6")
                stem_top = stem_top or joint + 6
                link = f"from {'caller' if source == CALLER else f'stage {source}'}, {link}"
            self._write([crossing.value for crossing in crossings if not crossing.cast], stem)
            for crossing in crossings:
                if crossing.cast:
                    self._write([crossing.value], stem)
                    self._write([crossing.cast], stem, _CAST)
            self._write([link], stem, _FAINT)
        self.y += _PADDING
        if stem_top:
            self._path(f"M{stem},{stem_top} V{self.y - 8}")
            self.shapes.append(f'<path d="M{stem - 4},{self.y - 8} h8 l-4,8 z" fill="{_FAINT}"/>')

    def _write(
        self, texts: Sequence[str], edge: int, colour: str = _INK, bold: bool = False
    ) -> None:
        """Side by side, in as many lines as they need."""
        x = start = edge + _PADDING
        room = self.right - _PADDING - start
        style = f'fill="{colour}"' + (' font-weight="bold"' if bold else "")
        for text in texts:
            text = text if text.isprintable() else repr(text)[1:-1]
            width = _width(text)
            self.shortfall = max(self.shortfall, width - room)
            if x > start and x + width > start + room:
                x, self.y = start, self.y + _LINE
            first, *rest = map(escape, _broken(text, room))
            more = "".join(f'<tspan x="{x}" dy="{_LINE}">{line}</tspan>' for line in rest)
            self.texts.append(f'<text x="{x}" y="{self.y + 13}" {style}>{first}{more}</text>')
            x, self.y = x + round(width + 2 * _CHARACTER), self.y + len(rest) * _LINE
        self.y += _LINE if texts else 0

    def _rectangle(self, left: int, top: int, fill: str, colour: str, dashes: str = "") -> None:
        self.shapes.append(
            f'<rect x="{left}" y="{top}" width="{self.right - left}" height="{self.y - top}" '
            f'rx="8" fill="{fill}" stroke="{colour}" '
            f'stroke-width="{3 if colour == _SLOWEST else 1.5}"{dashes}/>'
        )

    def _path(self, route: str) -> None:
        self.shapes.append(f'<path d="{route}" fill="none" stroke="{_FAINT}"/>')


def _width(text: str) -> float:
    """Letters beyond Latin, Greek and Cyrillic come from other fonts, and get two cells."""
    return _CHARACTER * sum(1 if character < "\u0530" else 2 for character in text)


def _broken(text: str, room: float) -> list[str]:
    lines = [""]
    for character in text:
        if _width(lines[-1] + character) > room:
            lines.append("")
        lines[-1] += character
    return lines
