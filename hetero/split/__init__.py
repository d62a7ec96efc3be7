"""Splitting a model that already exists: its modules move to workers, and its code stays as is."""
