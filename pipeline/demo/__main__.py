"""Paint scenes that the shipped checkpoint has not seen, and put them through the main job."""

import sys
from collections import Counter

import pipeline
from pipeline import storage
from pipeline.demo import WEIGHTS
from pipeline.scenes import write_scenes
from pipeline.tables import Output

SCENES = 200


def main(folder: str = "demo") -> None:
    scenes, shards, tables, page = (
        f"{folder}/{name}" for name in ("scenes", "shards", "tables", "report.html")
    )
    images = f"{scenes}/images/test"
    if not storage.stat(f"{scenes}/annotations/test.json"):  # written last
        print(f"Painting {SCENES} labelled scenes in {scenes}")
        write_scenes(scenes, {"test": SCENES})

    print(f"\n$ rayrcnn pack {images} {shards}", flush=True)
    print(pipeline.pack(images, shards))

    print(f"\n$ rayrcnn detect {shards} {tables} --weights {WEIGHTS}", flush=True)
    print(pipeline.detect(shards, tables, weights=WEIGHTS))
    found = Output(tables).table("detections", ["label", "score"]).to_pylist()
    sure = Counter(row["label"] for row in found if row["score"] >= 0.5)
    print("Scoring 0.5 or more:", ", ".join(f"{n} × {label}" for label, n in sure.most_common()))

    print(f"\n$ rayrcnn evaluate {tables} {scenes}", flush=True)
    print(pipeline.evaluate(tables, scenes))

    print(f"\n$ rayrcnn report {tables} {page} --dataset {scenes}", flush=True)
    print(pipeline.report(tables, page, dataset=scenes))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except (pipeline.UsageError, pipeline.RunError) as error:
        sys.exit(f"rayrcnn: {error}")
