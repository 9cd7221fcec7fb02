"""Mega MoE is not offered. Frameworks choose their path by the names that exist, so this module has none."""
