"""The one worker: its weights, stages, activations and part of each optimizer. No Ray here."""
