"""Draws the main tables of the performance page."""

import html
import re

FONT = 'font-family="sans-serif" font-size="12"'
CHARTED = ("training", "throughput", "handles", "checkpoints")
LEFT, UNIT, ROW, TOP, MOST = 250, 220, 20, 50, 2.0


def of(page):
    text = "".join(page.partition(f"<!-- {name} -->")[2].partition("<!-- end -->")[0] for name in CHARTED)
    rows = re.findall(r"^\| (.*?) \| ([\d.]+) \| ([\d.]+)–([\d.]+)", text, re.MULTILINE)
    width, bottom = LEFT + int(UNIT * MOST) + 60, TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" {FONT}>',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Speed as a ratio to each baseline</text>',
        '<text x="10" y="37" fill="#555">A bar is the median, and its line the range of the rounds.</text>',
    ]
    for tick in (0, 0.5, 1, 1.5, 2):
        x = LEFT + UNIT * tick
        parts.append(
            f'<path d="M{x} {TOP}V{bottom}" stroke="#ddd"/>'
            f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick}×</text>'
        )
    for index, (name, *ratios) in enumerate(rows):
        y, (median, low, high) = TOP + ROW * index, (LEFT + UNIT * min(float(ratio), MOST) for ratio in ratios)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{html.escape(name.replace("`", ""))}</text>',
            f'<rect x="{LEFT}" y="{y + 3}" width="{median - LEFT:.0f}" height="14" fill="#8ab8dc"/>',
            f'<path d="M{low:.0f} {y + 10}H{high:.0f}" stroke="black"/>',
            f'<text x="{high + 6:.0f}" y="{y + 14}">{ratios[0]}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
