"""Reads just enough of a run: exact totals and failures, and a sample of its boxes."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline import storage
from pipeline.datasets.files import for_each
from pipeline.tables import DETECTIONS, Output

_ENOUGH_ROWS, _ENOUGH_GROUPS, _MOST_GROUPS = 500_000, 8, 256
_MOST_CAUSES, _EXAMPLES = 12, 3
# Pictures come from the head of a row group, so that a large run's gallery opens few shards.
_HEAD_ROWS = 10_000


class Failure(NamedTuple):
    cause: str
    number: int
    examples: list[dict[str, str]]  # image and error


class _Group(NamedTuple):
    part: str
    number: int
    rows: int


@dataclass(frozen=True)
class Survey:
    images: int
    failed: int
    detections: int
    failures: list[Failure]  # the commonest causes
    sample: pa.Table  # label, score and side (root of the area) of each sampled box
    showable: pa.Table  # every box of some images, with the `part` that holds them


def survey(output: Output) -> Survey:
    def addresses(table: str) -> list[str]:
        return [output.address(table, part) for part in output.parts]

    counted = for_each(_count_images, addresses("images"))
    causes = sum((causes for _, causes in counted), Counter[str]())
    failures = []
    for cause, number in causes.most_common(_MOST_CAUSES):
        part = next(p for p, (_, own) in zip(output.parts, counted, strict=True) if cause in own)
        rows = output.read("images", part, ["image", "error"])
        examples = rows.filter(pc.equal(_causes(rows["error"]), cause))[:_EXAMPLES]
        failures.append(Failure(cause, number, examples.to_pylist()))

    groups = [group for own in for_each(_groups, addresses("detections")) for group in own]
    chosen = defaultdict(list)
    for group in _choose(groups):
        chosen[output.address("detections", group.part)].append(group)
    read = [pair for own in for_each(partial(_read, chosen), list(chosen)) for pair in own]
    nothing = DETECTIONS.empty_table()
    samples, heads = zip(*read or [(_measured(nothing), _in_part(nothing, ""))], strict=True)
    return Survey(
        images=sum(images for images, _ in counted),
        failed=causes.total(),
        detections=sum(group.rows for group in groups),
        failures=failures,
        sample=pa.concat_tables(samples),
        showable=pa.concat_tables(heads),
    )


def _count_images(address: str) -> tuple[int, Counter[str]]:
    """A part's rows and its failures by cause, from one column that is nearly all nulls."""
    with storage.open_file(address) as file:
        errors = pq.ParquetFile(file).read(["error"], use_threads=False)["error"]
    tally = pc.value_counts(_causes(errors.drop_null())).to_pylist()
    return len(errors), Counter({t["values"]: t["counts"] for t in tally if t["values"]})


def _causes(errors: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_element(pc.split_pattern(errors, ": ", max_splits=1), 0)  # "cause: detail"


def _groups(address: str) -> list[_Group]:
    with storage.open_file(address) as file:
        footer = pq.read_metadata(file)
    part, numbers = address.rpartition("/")[2], range(footer.num_row_groups)
    return [_Group(part, n, rows) for n in numbers if (rows := footer.row_group(n).num_rows)]


def _choose(groups: list[_Group]) -> list[_Group]:
    """Row groups drawn evenly, so that every box has the same chance. All of a small run's."""
    drawn = Random(0).sample(groups, min(len(groups), _MOST_GROUPS))
    enough = int(np.cumsum([group.rows for group in drawn]).searchsorted(_ENOUGH_ROWS)) + 1
    return sorted(drawn[: max(enough, _ENOUGH_GROUPS)])


def _read(chosen: dict[str, list[_Group]], address: str) -> list[tuple[pa.Table, pa.Table]]:
    pairs = []
    with storage.open_file(address) as file:
        parquet = pq.ParquetFile(file, read_dictionary=["image"])
        for group in chosen[address]:
            table = parquet.read_row_group(group.number, DETECTIONS.names)
            head = table[:_HEAD_ROWS].cast(DETECTIONS)
            # An image at a cut may have more boxes on its other side.
            cut = [head["image"][0].as_py()] if group.number else []
            if len(head) < len(table) or group.number < parquet.num_row_groups - 1:
                cut.append(head["image"][-1].as_py())
            whole = head.filter(~pc.field("image").isin(pa.array(cut, pa.string())))
            pairs.append((_measured(table), _in_part(whole, group.part)))
    return pairs


def _measured(table: pa.Table) -> pa.Table:
    x1, y1, x2, y2 = (table[name].to_numpy() for name in ("x1", "y1", "x2", "y2"))
    return table.select(["label", "score"]).append_column("side", [np.sqrt((x2 - x1) * (y2 - y1))])


def _in_part(table: pa.Table, part: str) -> pa.Table:
    return table.append_column("part", pa.repeat(part, len(table)))
