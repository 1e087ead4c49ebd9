"""Apprenticeship learning for object detection (Kobetski and Sullivan)."""
