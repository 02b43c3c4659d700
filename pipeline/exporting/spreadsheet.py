"""CSV with a row for each box, in which no name can run as a formula."""

import codecs

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.exporting.writing import as_text, scoring, whole_file
from pipeline.tables import DETECTIONS, Output

# A cell can also start after a semicolon, tab or line break, depending on the reader's locale.
_FORMULA = r"""(^|[;\t\r\n])([\s"]*[=+\-@＝＋－＠])"""
_SHEET_ROWS = 2**20


def write(output: Output, address: str, min_score: float) -> tuple[int, list[str]]:
    count = 0
    with whole_file(address) as file:
        file.write(codecs.BOM_UTF8)  # or Excel garbles accents
        file.write(",".join(DETECTIONS.names).encode() + b"\n")
        parts = (scoring(part, min_score) for part in output.scan("detections", DETECTIONS.names))
        for rows, text in as_text(parts, _as_csv):
            file.write(text)
            count += rows
    too_long = f"A spreadsheet shows only the first {_SHEET_ROWS:,} rows; try --min-score."
    return count, [too_long] if count >= _SHEET_ROWS else []


def _as_csv(rows: pa.RecordBatch) -> pa.Buffer:
    columns = [_inert(column) if column.type == pa.string() else column for column in rows.columns]
    text, options = pa.BufferOutputStream(), pyarrow.csv.WriteOptions(include_header=False)
    pyarrow.csv.write_csv(pa.table(columns, DETECTIONS.names), text, options)
    return text.getvalue()


def _inert(column: pa.Array) -> pa.Array:
    """Put an apostrophe before whatever could start a formula, once for each distinct text."""
    coded = column.dictionary_encode()
    return pc.replace_substring_regex(coded.dictionary, _FORMULA, r"\1'\2").take(coded.indices)
