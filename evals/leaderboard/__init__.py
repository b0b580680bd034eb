"""Ranks agents by what our judge found. The rules are in docs/leaderboard.md."""
