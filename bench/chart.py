"""Draws each workload's speed, relative to the fastest peer's, as SVG."""

import math
from collections.abc import Sequence
from html import escape

import report
from measure import Sample

COLOURS = {report.COMPILED: "#1f6feb", report.HEDDLE: "#9aa4af"}
PANEL_WIDTH, LABEL_WIDTH, BARS_WIDTH = 400, 90, 250
ROW_HEIGHT, BAR_HEIGHT, TOP = 34, 13, 74


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'


def panel(left: int, ranks: int, samples: Sequence[Sample]) -> list[str]:
    speeds = {}
    for row in report.step_time_rows(samples, {}):
        speeds[row.label] = {name: report.gain(row, name) for name in COLOURS if name in row.values}
    unit = BARS_WIDTH / math.ceil(max(speed for row in speeds.values() for speed in row.values()))
    start = left + LABEL_WIDTH
    parts = [text(start, TOP - 10, f"{ranks} rank{'s' * (ranks > 1)}", 'font-weight="bold"')]
    for index, (workload, by_contender) in enumerate(speeds.items()):
        top = TOP + index * ROW_HEIGHT
        parts.append(text(start - 8, top + 11, workload, 'text-anchor="end"'))
        for place, (name, speed) in enumerate(by_contender.items()):
            y = top + place * BAR_HEIGHT
            parts += [
                bar(start, y, speed * unit, COLOURS[name]),
                text(start + max(speed, 1) * unit + 5, y + 11, f"{speed:.2f}x"),
            ]
    parts.append(f'<path d="M{start + unit:.1f} {TOP - 4}v{len(speeds) * ROW_HEIGHT}" stroke="#d1242f"/>')
    return parts


def draw(samples: Sequence[Sample], caption: str) -> str:
    groups = report.by_ranks(samples)
    width = max(len(groups), 2) * PANEL_WIDTH
    height = TOP + len({sample.workload for sample in samples}) * ROW_HEIGHT + 26
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(
            10,
            20,
            "Speed, where the fastest of Fabric, torch.compile and JAX is 1 (red line)",
            'font-size="15" font-weight="bold"',
        ),
        text(10, height - 10, caption, 'fill="#59636e"'),
    ]
    for index, (name, colour) in enumerate(COLOURS.items()):
        parts += [bar(10 + 130 * index, 30, BAR_HEIGHT, colour), text(28 + 130 * index, 41, name)]
    for index, (ranks, group) in enumerate(groups.items()):
        parts += panel(index * PANEL_WIDTH, ranks, group)
    return "\n".join([*parts, "</svg>", ""])
