"""CSV with a row for each box, in which no name can run as a formula."""

import codecs

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.exporting.writing import scoring, whole_file
from pipeline.tables import DETECTIONS, Output

# A cell can also start after a semicolon, tab or line break, depending on the reader's locale.
_FORMULA = r"""(^|[;\t\r\n])([\s"]*[=+\-@＝＋－＠])"""
_SHEET_ROWS = 2**20


def write(output: Output, address: str, min_score: float) -> tuple[int, list[str]]:
    count = 0
    with whole_file(address) as file:
        file.write(codecs.BOM_UTF8)  # or Excel garbles accents
        file.write(",".join(DETECTIONS.names).encode() + b"\n")
        for part in output.scan("detections", DETECTIONS.names):
            table = scoring(part, min_score)
            columns = [_inert(c) if c.type == pa.string() else c for c in table.columns]
            options = pyarrow.csv.WriteOptions(include_header=False, batch_size=1 << 14)
            pyarrow.csv.write_csv(pa.table(columns, DETECTIONS.names), file, options)
            count += len(table)
    too_long = f"A spreadsheet shows only the first {_SHEET_ROWS:,} rows; try --min-score."
    return count, [too_long] if count >= _SHEET_ROWS else []


def _inert(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before whatever could start a formula, once for each distinct text."""
    chunks = [chunk.dictionary_encode() for chunk in column.chunks]
    safe = [pc.replace_substring_regex(c.dictionary, _FORMULA, r"\1'\2") for c in chunks]
    taken = [texts.take(chunk.indices) for texts, chunk in zip(safe, chunks, strict=True)]
    return pa.chunked_array(taken, pa.string())
