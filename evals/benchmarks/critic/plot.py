"""The reliability plot, as SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from hotloop.agents.critic.scores import ReliabilityPoint, Scores

SIDE, MARGIN = 260, 55


def reliability_plot(scores: Scores, hardware: str) -> str:
    width, height = 2 * (SIDE + MARGIN) + 30, SIDE + 2 * MARGIN + 15
    caption = f"{escape(hardware)}: {scores.count} forecasts on held-out families. A dot's area is its share of them."
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        *_panel(MARGIN, f"The likeliest bin (error {scores.calibration_error:.3f})", scores.reliability),
        *_panel(2 * MARGIN + SIDE, f"A win (error {scores.win_calibration_error:.3f})", scores.win_reliability),
        f'<text x="{width / 2}" y="{height - 10}" text-anchor="middle" font-size="11">{caption}</text></svg>',
    ]
    return "\n".join(shapes) + "\n"


def _panel(left: int, title: str, buckets: Sequence[ReliabilityPoint]) -> Iterator[str]:
    top = MARGIN - 15
    bottom, middle = top + SIDE, left + SIDE / 2
    yield f'<text x="{middle}" y="{top - 18}" text-anchor="middle" font-weight="bold">{title}</text>'
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = left + tick * SIDE, bottom - tick * SIDE
        yield f'<path d="M{x} {top}v{SIDE}M{left} {y}h{SIDE}" stroke="#e4e4e4"/>'
        yield f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{tick:g}</text>'
        yield f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{tick:g}</text>'
    yield f'<path d="M{left} {bottom}l{SIDE} {-SIDE}" stroke="#888" stroke-dasharray="4"/>'
    yield f'<text x="{middle}" y="{bottom + 34}" text-anchor="middle">chance stated</text>'
    place = f"translate({left - 38} {top + SIDE / 2}) rotate(-90)"
    yield f'<text transform="{place}" text-anchor="middle">how often it came true</text>'
    for bucket in buckets:
        x, y = left + bucket.stated * SIDE, bottom - bucket.observed * SIDE
        radius = max(1.5, 16 * math.sqrt(bucket.share))
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="#2f6fb3" fill-opacity="0.75"/>'
