"""The programs behind the published figures."""
