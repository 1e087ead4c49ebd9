"""Figures and the HTML report, made from what a study leaves in its folder."""
