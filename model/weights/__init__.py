"""Checkpoints: our own format, torchvision's state dicts, and its COCO releases."""
