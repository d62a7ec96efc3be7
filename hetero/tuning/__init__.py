"""`hetero profile` and `hetero tune`: measuring a pipeline on data, and sizing it by that."""
