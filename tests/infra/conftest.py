import runpy
import shlex
import sys
from unittest import mock

import pytest

import pipeline


@pytest.fixture
def parse(pytestconfig, monkeypatch):
    """The arguments that the real script hands to the pipeline for `python jobs/NAME.py ...`."""

    def parse(command):
        python, *argv = shlex.split(command)
        assert python == "python"
        monkeypatch.setattr(sys, "argv", argv)
        called = mock.Mock(side_effect=SystemExit("parsed"))
        with (
            mock.patch.dict(vars(pipeline), detect=called, train=called),
            pytest.raises(SystemExit, match="parsed"),
        ):
            runpy.run_path(str(pytestconfig.rootpath / argv[0]), run_name="__main__")
        return called.call_args.kwargs

    return parse
