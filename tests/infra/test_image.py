"""No container engine is needed to see that the image would hold all that it runs."""

import os
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_image_holds_every_package_and_nothing_else():
    lines = re.findall(r"^COPY (.+) \S+$", (ROOT / "infra/Dockerfile").read_text(), re.MULTILINE)
    copied = {name for line in lines for name in line.split()}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = {
        name.rstrip("*") for name in project["tool"]["setuptools"]["packages"]["find"]["include"]
    }
    assert copied == packages | {"pyproject.toml", "constraints.txt"}
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_the_main_job_runs_by_its_bare_name():
    script = ROOT / "jobs/detect_bucket.py"
    assert os.access(script, os.X_OK)
    assert script.read_text().startswith("#!/usr/bin/env python\n")
