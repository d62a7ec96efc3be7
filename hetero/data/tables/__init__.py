"""CSV and TSV files as people save them. `reader.CsvFile` is the entry.

It splits the text into `rows`, finds the `layout` (the delimiter, the header and the first row of
data), picks each input's `columns` from the `data_rows`, and parses their `numbers`. Where a file
can be read in two ways it never guesses: the error names the flags, in `options`, that choose one.
"""
