"""The demo, `python -m pipeline.demo`. docs/training.md says how its checkpoint was made."""

from pathlib import Path

WEIGHTS = Path(__file__).with_name("scenes.safetensors")
