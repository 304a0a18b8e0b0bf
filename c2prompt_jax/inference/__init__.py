"""Trained models: their logits and their scores."""
