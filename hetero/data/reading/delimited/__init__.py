"""CSV and TSV files as people save them. Start at `reader.py`.

It finds the `layout` (the delimiter, the header and the first row of data) from the first `rows`.
pyarrow then parses `blocks` of plain rows, and `data_rows.py` takes over at the first that is not.
Where a file can be read in two ways nothing is guessed: the error names the flags that choose one.
"""
