"""The race as an SVG chart, with one panel for each model."""

import statistics
from html import escape

_COLUMNS = 2
_PANEL_WIDTH, _NAME_WIDTH, _BAR_WIDTH = 440, 185, 200
_ROW_HEIGHT, _TITLE_HEIGHT = 20, 40


def draw(results: dict[str, dict[str, list[float]]]) -> str:
    """`results` are each round's images per second, by model and then by server."""
    panel_height = _TITLE_HEIGHT + _ROW_HEIGHT * max(map(len, results.values()))
    width, height = _COLUMNS * _PANEL_WIDTH, -(-len(results) // _COLUMNS) * panel_height + 36
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#222">',
        f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
    ]
    for number, (model, rates) in enumerate(results.items()):
        row, column = divmod(number, _COLUMNS)
        lines.append(f'<g transform="translate({column * _PANEL_WIDTH} {row * panel_height})">')
        lines += [*_panel(model, rates), "</g>"]
    note = "Images per second: medians, with a line for the range. The limit has no server."
    return "\n".join([*lines, f'<text x="12" y="{height - 12}" fill="#555">{note}</text>', "</svg>\n"])


def _panel(model: str, rates: dict[str, list[float]]) -> list[str]:
    scale = _BAR_WIDTH / max(map(max, rates.values()))
    lines = [f'<text x="{_NAME_WIDTH}" y="28" font-size="14" font-weight="bold">{escape(model)}</text>']
    for row, name in enumerate(sorted(rates, key=lambda name: -statistics.median(rates[name]))):
        top, median = _TITLE_HEIGHT + row * _ROW_HEIGHT, statistics.median(rates[name])
        low, high = (_NAME_WIDTH + scale * pick(rates[name]) for pick in (min, max))
        color = {"tagserve": "#1c5fd4", "the limit": "#e3e6eb"}.get(name.partition(",")[0], "#9aa3b1")
        lines.append(
            f'<text x="{_NAME_WIDTH - 6}" y="{top + 11}" text-anchor="end">{escape(name)}</text>'
            f'<rect x="{_NAME_WIDTH}" y="{top}" width="{scale * median:.1f}" height="14" fill="{color}"/>'
            f'<path d="M{low:.1f} {top + 7}H{high:.1f}" stroke="#222"/>'
            f'<text x="{high + 5:.1f}" y="{top + 11}">{median:,.0f}</text>'
        )
    return lines
