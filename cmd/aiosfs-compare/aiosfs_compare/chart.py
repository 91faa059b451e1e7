"""A bar for each ratio, as an SVG that needs nothing else."""

import math
from html import escape

from .results import Ratio, Result, Row
from .table import heading, ratio_text

WIDTH, BARS_LEFT, BARS_WIDTH = 780, 190, 520
LINE = 19
# Told apart by colour-blind readers too.
COLOURS = {"aiosfs": "#0072b2", "ext4": "#8a8f98", "fuse2fs": "#e69f00"}
INK = "#1f2328"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(row: Row, ratio: Ratio, y: float, scale: float) -> list[str]:
    least, most = (BARS_LEFT + min(end * scale, BARS_WIDTH) for end in (ratio.least, ratio.most))
    length = max(ratio.median * scale, 1)
    halo = 'stroke="#fff" stroke-width="3" paint-order="stroke"'
    return [
        text(BARS_LEFT - 8, y + 12, row.system, 'text-anchor="end"'),
        f'<rect x="{BARS_LEFT}" y="{y + 1}" width="{length:.1f}" height="{LINE - 5}" '
        f'fill="{COLOURS[row.kind]}"/>',
        f'<path d="M{least:.1f} {y + 8}H{most:.1f}" stroke="{INK}"/>',
        text(most + 6, y + 12, f"{ratio_text(ratio.median)}x", halo),
    ]


def ratio_chart(results: list[Result]) -> str:
    """Empty if there is no ratio to draw."""
    drawn = [
        (result, [(row, row.ratio) for row in result.rows if row.ratio])
        for result in results
        if any(row.ratio for row in result.rows)
    ]
    if not drawn:
        return ""
    largest = max(ratio.median for _, rows in drawn for _, ratio in rows)
    scale = BARS_WIDTH / (math.ceil(max(largest, 1) * 2.2) / 2)
    level = BARS_LEFT + scale
    baselines = " or ".join(dict.fromkeys(result.baseline for result, _ in drawn))
    parts = [text(level, 16, f"{baselines} = 1", 'text-anchor="middle"')]
    y = 22
    for result, rows in drawn:
        parts.append(text(8, y + 14, heading(result), 'font-weight="600"'))
        y += LINE + 2
        parts.append(
            f'<path d="M{level:.1f} {y - 2}v{LINE * len(rows) + 1}" stroke="{INK}" '
            'stroke-dasharray="3 2"/>'
        )
        for row, ratio in rows:
            parts += bar(row, ratio, y, scale)
            y += LINE
        y += 6
    caption = f"Speed as a multiple of {baselines}'s: longer is faster. Lines span the rounds."
    parts.append(text(8, y + 14, caption, 'fill="#59636e"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 24}" '
            f'width="{WIDTH}" role="img" font-family="sans-serif" font-size="12" fill="{INK}">',
            f"<title>{escape(caption)}</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
