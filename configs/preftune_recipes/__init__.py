"""The shipped recipes and prompt sets."""

from pathlib import Path

FOLDER = Path(__file__).parent
