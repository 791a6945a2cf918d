"""Runs that step in backward, one parameter at a time."""

import copy
import warnings

from support.cases import ADAMW
from support.training import Model, Run, assert_runs_equal

EAGER = {"step_in_backward": True, "bucket_bytes": 1}


def start(model=None, **options):
    model = model or Model()
    return Run(model, ADAMW.make(model.named_parameters(), **EAGER | options))


def assert_goes_on_as_an_ordinary_run(run):
    model = copy.deepcopy(run.model)
    ordinary = Run(model, ADAMW.make(model.named_parameters()))
    with warnings.catch_warnings(action="ignore"):
        ordinary.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    assert_runs_equal(ordinary.train(range(7, 9)), run.train(range(7, 9)))
