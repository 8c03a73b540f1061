"""Everything that a user can set. Each option is declared here once, for the command line, pytest and Python."""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.cases.record import TIERS
from conformance.errors import BadInput
from conformance.inputs.arrays import parse_shape
from conformance.oracle import tasks
from conformance.precision import PRECISIONS, Array, Shape
from conformance.results.runs import parse_shard
from conformance.targets.base import Target

_LONGEST_WAIT = 1e6
"""In seconds. The system cannot wait much longer."""


@dataclass(frozen=True)
class Option:
    flag: str
    """Such as `--seed N`, with no word after a switch."""
    help: str
    read: Callable[[Any], Any] = str
    """Takes the user's text or value. It raises ValueError with what the value must be."""
    choices: Collection[str] | None = None
    keyword: str | None = None
    """Its name in Python, if that is not the field's."""
    is_input: bool = False
    is_replayed: bool = False
    """Whether the command that replays a failure needs it."""

    @property
    def name(self) -> str:
        return self.flag.split()[0]

    def value_of(self, given: Any) -> Any:
        if self.choices and given not in self.choices:
            raise BadInput(f"there is no {self.name.strip('-')} {given!r}; choose from {', '.join(self.choices)}")
        try:
            return self.read(given)
        except (ValueError, TypeError) as error:
            raise BadInput(f"{self.name} {error}") from None


def option(default: Any, *declaration: Any, **more: Any) -> Any:
    """Declare a field's option. One whose default is `()` may be repeated, and a boolean one is a switch."""
    return dataclasses.field(default=default, metadata={"option": Option(*declaration, **more)})


def number(kind: type, least: float = -math.inf, most: float = math.inf, above: bool = False) -> Callable[[Any], Any]:
    def read(given: Any) -> Any:
        try:
            value = kind(given)
        except ValueError:
            raise ValueError(f"must be a {'whole ' * (kind is int)}number, not {given!r}") from None
        if not (math.isfinite(value) and least <= value <= most) or (above and value == least):
            bound = f"more than {least:,}" if above else f"{least:,} or more"
            raise ValueError(f"must be {bound if most == math.inf else f'from {least:,} to {most:,}'}, not {given}")
        return value

    return read


def seconds(given: Any) -> float:
    return min(number(float, 0, above=True)(given), _LONGEST_WAIT)


def usual_jobs() -> int:
    """For the commands whose work is all on the CPU."""
    return min(len(os.sched_getaffinity(0)), 8)


def _path(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ValueError("takes paths of files; pass arrays in a dict, by the names of the model's inputs")
    return Path(given)


def _checks(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise ValueError("must name at least one check")
    return names


def _shard(text: str) -> str:
    try:
        return "{}/{}".format(*parse_shard(text))
    except ValueError:
        raise ValueError(f"must be I/N with I from 1 to N, not {text!r}") from None


_READ: dict[str, Any] = {"read": _path, "is_input": True}
_CODE: dict[str, Any] = {**_READ, "is_replayed": True}


@dataclass(frozen=True)
class Tested:
    """What is under test."""

    targets: Sequence[str] = option(
        (), "--target NAME", "what to test (default: builtin), or its .py file", keyword="target"
    )
    plugins: Sequence[Path] = option((), "--plugins DIR", "a plugin folder, or a folder of them", **_CODE)
    plugin_libraries: Sequence[Path] = option((), "--plugin-library FILE", "a library of TensorRT plugins", **_CODE)
    custom_ops: Sequence[Path] = option((), "--custom-ops FILE", "a library of Paddle custom ops", **_CODE)
    paddle_python: Path | None = option(None, "--paddle-python PATH", "the interpreter of paddle-trt", **_CODE)
    hosted: bool = option(False, "--hosted", "host plugins even where TensorRT would take them", is_replayed=True)
    engine_cache: Path | None = option(None, "--engine-cache DIR", "keep engines here, and build none twice", _path)
    timing_cache: Path | None = option(None, "--timing-cache DIR", "of full TensorRT", _path, is_replayed=True)
    max_workspace: int = option(
        Target.max_workspace, "--max-workspace MIB", "of a tactic (default: 2048)", number(int, 1), is_replayed=True
    )
    max_length: int | None = option(
        None,
        "--max-length N",
        "of a loop or a result, where the model sets none",
        number(int, 1, 2**24),
        is_replayed=True,
    )
    opset: int | None = option(None, "--opset N", "of paddle2onnx (default: 17)", number(int, 7, 23), is_replayed=True)
    seed: int | None = option(None, "--seed N", "of inputs and weights (default: 0, or the bundle's)", number(int))


@dataclass(frozen=True)
class Matrix:
    """Which cases of the matrix run."""

    tier: str | None = option(None, "--tier NAME", "how much to run (default: pr, or the bundle's)", choices=TIERS)
    cases: Sequence[str] = option((), "--case ID", "only this case, in any tier; may hold *")
    shard: str | None = option(None, "--shard I/N", "run the I-th of N parts, counting from 1", _shard)
    bundle: Path | None = option(None, "--bundle FILE", "take references from this bundle, not from Paddle", **_READ)
    bundle_if_present: Path | None = option(None, "--bundle-if-present FILE", "the same, if it exists", **_READ)
    regressions: Sequence[Path] = option((), "--regressions FILE", "more fixed cases", **_CODE)
    fuzz_time: float = option(2.0, "--fuzz-time SECONDS", "of -m fuzz, for each op (default: 2)", seconds)
    keep_plans: Path | None = option(None, "--keep-plans DIR", "keep each plan that passes, for --old-plans", _path)
    old_plans: Path | None = option(None, "--old-plans DIR", "check that plans kept earlier still work", _path)
    run_id: str | None = option(None, "--run-id NAME", "the name of the run; shards that share it merge")
    resume: bool = option(False, "--resume", "go on with the run in --results, from where it stopped")


@dataclass(frozen=True)
class Graphs:
    """Which graphs are generated."""

    graphs: int | None = option(None, "--graphs N", "add N graphs (default: 100 with -m graphs)", number(int, 0, 10**6))
    graph_seed: int | None = option(None, "--graph-seed N", "from which they are drawn (default: --seed)", number(int))
    steer_by: Sequence[Path] = option((), "--steer-by FILE", "prefer what these earlier results lack", **_READ)
    reduce_graphs: bool = option(True, "--no-reduce", "do not reduce graphs that fail")


@dataclass(frozen=True)
class FromPytest:
    """What pytest's own options say. pytest applies the filters itself."""

    markers: str = ""
    keyword: str = ""
    deselect: Sequence[str] = ()
    other_filters: Sequence[str] = ()
    """Any other options that narrow the run, as words of a command line."""
    pytest_junit: Path | None = None


@dataclass(frozen=True)
class Models:
    """Which models are checked in place of the matrix, and at which inputs."""

    paths: Sequence[Path] = ()
    dtypes: Sequence[str] = option((), "--dtype NAME", "the precision (default: fp32)", choices=PRECISIONS)
    shapes: Sequence[tuple[str, list[Shape]]] = option((), "--shape NAME=1x3x48x320", "or MIN:OPT:MAX", parse_shape)
    inputs: Sequence[Path] = option((), "--inputs PATH", "an image, .npy or .npz, or a folder or glob of them", **_READ)
    preprocess: Path | None = option(
        None, "--preprocess FILE", "an inference.yml, or a .py with preprocess(path)", **_READ
    )
    task: str | None = option(None, "--task NAME", "in whose terms answers are compared", choices=tasks.KINDS)
    arrays: Mapping[str, Array] | None = None
    """The inputs of one run, by name, in place of files."""
    onnx: Path | None = option(None, "--onnx FILE", "check this export of the model", **_READ)
    engine: Path | None = option(None, "--engine FILE", "check this engine of the model", **_READ)


@dataclass(frozen=True)
class Checking:
    """How a model is checked, and what is handed over."""

    checks: Sequence[str] = option((), "--checks LIST", "run only these, such as convert,build", _checks)
    route: str | None = option(None, "--route NAME", "default: plugin if you name one", choices=("lowered", "plugin"))
    keep_fp32: Sequence[str] = option((), "--keep-fp32 NAME", "an op type, an op, a layer or an ONNX node; or auto")
    io_dtype: str | None = option(None, "--io-dtype NAME", "of a half-precision engine's ends", choices=("fp32",))
    max_error: float | None = option(
        None, "--max-error X", "the largest relative L2 error (in fp16: 0.02)", number(float, 0, above=True)
    )
    min_agreement: float | None = option(
        None, "--min-agreement X", "the least share of inputs with Paddle's answer (default: 0.95)", number(float, 0, 1)
    )
    layers: bool = option(False, "--layers", "also give the error at each op, and the time of each engine layer")
    work_around: bool = option(False, "--work-around", "if TensorRT is at fault, look for a graph that it gets right")
    in_parts: bool = option(False, "--in-parts", "if some ops do not convert, check the parts between them")
    blame: bool = option(True, "--no-blame", "do not search for the op at fault")
    reduce: bool = option(False, "--reduce", "also shrink what fails, to the fewest ops and the smallest shapes")
    export: Path | None = option(None, "--export DIR", "write model.onnx and model.engine if they pass", _path)
    write_bundle: Path | None = option(None, "--write-bundle FILE", "for a GPU host with no Paddle", _path)


@dataclass(frozen=True)
class Judging:
    """How results are judged."""

    known_failures: Sequence[Path] = option((), "--known-failures FILE", "more known-failure rules", **_CODE)
    baseline: Path | None = option(None, "--baseline FILE", "fail on regressions from this run or history", **_READ)
    accepted: Sequence[Path] = option((), "--accepted FILE", "accepted changes from the baseline", **_READ)
    only_new: bool = option(False, "--only-new", "a flaky failure, or one that the baseline has, counts as known")
    retries: int | None = option(
        None, "--retries N", "of a failure or regression (default: 2 with --baseline)", number(int, 0, 100)
    )
    require_gpu: bool = option(False, "--require-gpu", "fail if a GPU check could not run")


@dataclass(frozen=True)
class Outputs:
    """What is written."""

    results: Path | None = option(None, "--results FILE", "default: .conformance/RUN/results.jsonl", _path)
    report: Path | None = option(None, "--report FILE", "the HTML report (default: beside the results)", _path)
    junit: Path | None = option(None, "--junit FILE", "also write JUnit XML", _path)
    markdown: Path | None = option(None, "--markdown FILE", "also write a short summary", _path)


@dataclass(frozen=True)
class Running:
    """How the run goes."""

    jobs: int = option(1, "--jobs N", "work on this many cases at once", number(int, 1))
    time_limit: float = option(300.0, "--time-limit SECONDS", "for one step (default: 300; check: 3600)", seconds)
    verbose: bool = option(False, "--verbose", "also say how each output was compared, and count the outcomes")
    launcher: str = "pytest"
    """The command that replays a case of the matrix."""
    command: str = ""
    """The whole command line, which the result file records."""


@dataclass(frozen=True)
class Settings:
    tested: Tested
    matrix: Matrix
    graphs: Graphs
    pytest: FromPytest
    models: Models
    checking: Checking
    judging: Judging
    outputs: Outputs
    running: Running

    @classmethod
    def of(cls, **values: Any) -> "Settings":
        """Return the defaults, with these values of any group's fields."""
        return cls(*(group() for group in _GROUPS)).but(**values)

    @classmethod
    def of_models(cls, paths: Sequence[Path], **values: Any) -> "Settings":
        return cls.of(paths=paths, time_limit=3600.0).but(**values)

    def but(self, **values: Any) -> "Settings":
        groups = []
        for group in vars(self).values():
            groups.append(
                dataclasses.replace(group, **{name: values.pop(name) for name in vars(group) if name in values})
            )
        assert not values, values
        return Settings(*groups)

    def given(self, wanted: Callable[[Option], bool]) -> Iterator[tuple[Option, Any]]:
        """Yield each value of the wanted options that is not the default."""
        for group in vars(self).values():
            for field, declared in options_of(type(group)):
                if wanted(declared) and (value := getattr(group, field.name)) != field.default:
                    yield from ((declared, each) for each in (value if field.default == () else [value]))

    @property
    def input_paths(self) -> list[Path]:
        """Return the files and folders that the run reads."""
        return [*self.models.paths, *(path for _, path in self.given(lambda declared: declared.is_input))]


_GROUPS: list[Any] = [field.type for field in dataclasses.fields(Settings)]
OF_RUN = (Tested, Matrix, Graphs, Judging, Outputs, "time_limit")
OF_CHECK = (Models, Checking, Tested, Judging, Outputs, Running)
"""The options of each command: whole groups, or single fields."""

Field = dataclasses.Field[Any]


def options_of(*wanted: type | str) -> Iterator[tuple[Field, Option]]:
    for each in wanted:
        groups: Sequence[Any] = _GROUPS if isinstance(each, str) else [each]
        for field in (field for group in groups for field in dataclasses.fields(group)):
            if field.metadata and (field.name == each or not isinstance(each, str)):
                yield field, field.metadata["option"]


def add_options(add: Callable[..., Any], *wanted: type | str) -> None:
    """Declare options with argparse's `add_argument`, or pytest's `addoption`. `parsed` reads them."""
    for field, declared in options_of(*wanted):
        flag, _, metavar = declared.flag.partition(" ")
        action = "append" if field.default == () else "store"
        details = (
            {"action": action, "metavar": metavar} if metavar else {"action": "store_const", "const": not field.default}
        )
        choices = f": {', '.join(declared.choices)}" if declared.choices else ""
        text = declared.help + choices + ("; may be repeated" if action == "append" else "")
        add(
            *([flag[1:3]] if flag in ("--jobs", "--verbose") else []),
            flag,
            dest=f"conformance_{field.name}",
            help=text,
            **details,
        )


def parsed(namespace: argparse.Namespace, *wanted: type | str) -> dict[str, Any]:
    """Return the values of the options that the command line gave, by their fields' names."""
    given = {field.name: getattr(namespace, f"conformance_{field.name}") for field, _ in options_of(*wanted)}
    return _values(given, wanted)


def from_keywords(keywords: Mapping[str, Any], *wanted: type | str) -> dict[str, Any]:
    """Return the same for the keyword arguments of a Python call."""
    names = {declared.keyword or field.name: field.name for field, declared in options_of(*wanted)}
    if unknown := sorted(keywords.keys() - names.keys()):
        raise TypeError(f"there is no option {unknown[0]!r}; choose from {', '.join(names)}")
    return _values({names[keyword]: value for keyword, value in keywords.items()}, wanted)


def _values(given: Mapping[str, Any], wanted: Sequence[type | str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field, declared in options_of(*wanted):
        if (value := given.get(field.name)) is None:
            continue
        if field.default == ():  # one name or path stands for a list of one
            items = map(declared.value_of, [value] if isinstance(value, str | os.PathLike) else value)
            values[field.name] = tuple(x for item in items for x in (item if isinstance(item, list) else [item]))
        else:
            values[field.name] = bool(value) if isinstance(field.default, bool) else declared.value_of(value)
    return values
