"""Derives a new version from a stored model: `calibrate`, `finetune` and `adapt`.

Nothing is re-exported, because `recalibration`, `parents` and `summary` must import no torch.
"""
