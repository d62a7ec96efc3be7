"""Whether a spec's rows are independent, so that batches may be joined and cut."""
