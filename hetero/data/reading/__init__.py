"""Data files as a pipeline's inputs. Start at `dataset.py`.

A `Dataset` lists its files. The reader of each format (`delimited/`, `json_files.py`, `parquet.py`,
`arrays.py`) gives a file as `pieces` of consecutive rows. A table's reader only supplies columns:
its `selection` says which of them feed which input, and `conversion.py` makes them that input.
"""
