"""Cases whose subject is a saved program, such as a user's model, and not an op record."""

import re

from conformance.matrix.case import Config, ProgramSubject
from conformance.matrix.record import op
from conformance.matrix.setup import Setup
from conformance.precision import Precision


@op("model", deep=True, marks=["model"])
def record(case: Setup) -> None:
    """Stand in as the record of every saved program. What the case computes is hashed in its `content` axis."""


def config_id(name: str, precision: Precision) -> str:
    return "-".join([record.name, safe_name(name), precision.name])


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name)


def is_program_case(case: str) -> bool:
    return case.startswith(f"{record.name}-")


def model_of(case: str) -> str:
    """Return the model's name in the id of a case, without the number of a part."""
    return re.sub(r"\.part\d+$", "", case.split("-")[1])


def dtype_of(case: str) -> str:
    """Return the name of the precision in an id from `config_id`."""
    return case.rpartition("-")[2]


def config_of(case: str, subject: ProgramSubject) -> Config:
    values = {"dtype": dtype_of(case), "dynamic": "any" if len(subject.points) > 1 else "", "content": subject.digest}
    return Config(record, case, values, "smoke", timed=True, subject=subject)
