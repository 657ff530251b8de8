"""Draws the rows of the performance page that have a target."""

import html
import re

FONT = 'font-family="sans-serif" font-size="12"'
BLUE, ORANGE = "#4c8fc6", "#e8933a"
CHARTED = ("throughput", "handles", "checkpoints", "files")
LEFT, UNIT, ROW, TOP, MOST = 250, 220, 20, 50, 2.0


def of(page):
    text = "".join(page.partition(f"<!-- {name} -->")[2].partition("<!-- end -->")[0] for name in CHARTED)
    rows = re.findall(r"^\| (.*?) \| ([\d.]+) \| .*? \| ([\d.]+), (met)?", text, re.MULTILINE)
    width, bottom = LEFT + int(UNIT * MOST) + 60, TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" {FONT}>',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Speed as a ratio to each baseline, on the RAM drive</text>',
        '<text x="10" y="37" fill="#555">The black mark is the target. Blue meets it, and orange misses it.</text>',
    ]
    for tick in (0, 0.5, 1, 1.5, 2):
        x = LEFT + UNIT * tick
        parts.append(
            f'<path d="M{x} {TOP}V{bottom}" stroke="#ddd"/>'
            f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}×</text>'
        )
    for index, (name, ratio, target, is_met) in enumerate(rows):
        y, length, mark = TOP + ROW * index, UNIT * min(float(ratio), MOST), UNIT * float(target)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y + 3}" width="{length:.0f}" height="14" fill="{BLUE if is_met else ORANGE}"/>',
            f'<path d="M{LEFT + mark:.0f} {y + 1}v18" stroke="black" stroke-width="2"/>',
            f'<text x="{LEFT + max(length, mark) + 6:.0f}" y="{y + 14}">{ratio}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
