"""The front door. Every command of the CLI is one of these functions, with flags for keywords."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from bbt_ipt.compute import Compute
from bbt_ipt.errors import BbtIptError
from bbt_ipt.metrics import Metric
from bbt_ipt.records import Kind
from bbt_ipt.settings import BASELINES, OPTIMIZERS, MsfSettings, RunSettings, check_choice
from bbt_ipt.tasks import loading, suites
from bbt_ipt.tasks.columns import ReadOptions
from bbt_ipt.tasks.loading import load_task
from bbt_ipt.tasks.sources import DEFAULT_SAMPLE

if TYPE_CHECKING:
    from bbt_ipt.comparison import Comparison
    from bbt_ipt.sweeping import SweepResult
    from bbt_ipt.tuned import Tuned

PathLike = str | Path


class Reading(TypedDict, total=False):
    text_columns: str | Sequence[str]
    label_column: str
    label_words: Mapping[Any, str]
    kind: Kind
    metric: str
    encoding: str


class Placement(TypedDict, total=False):
    model: Any
    tokenizer: Any
    device: str
    dtype: str
    backend: str
    workers: int
    cuda_graphs: bool


class _Sampling(Reading, Placement, total=False):
    shots: int
    seed: int
    template: str
    max_tokens: int
    prompt_length: int
    dim: int


class Tuning(_Sampling, total=False):
    subspace: PathLike
    budget: int
    loss: str
    calibrate: bool
    start: str
    population: int
    step_size: float
    batch_rows: int
    steps: int
    learning_rate: float
    init: PathLike
    probe_model: str


class Learning(_Sampling, total=False):
    hidden: int
    prompt_steps: int
    steps: int
    centre_steps: int
    batch_size: int
    alpha: float
    recipe: str
    sentence_model: str


def _sort(options: Mapping[str, Any], *classes: type) -> list[dict[str, Any]]:
    """Deals keywords out to the classes that take them."""
    given = {k: str(v) if isinstance(v, Path) else v for k, v in options.items() if v is not None}
    names = [{field.name for field in fields(cls) if not field.name.startswith("_")} for cls in classes]
    if unknown := set(options).difference(*names):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return [{name: value for name, value in given.items() if name in own} for own in names]


def tune(
    data: Any = DEFAULT_SAMPLE,
    labels: Sequence[Any] | None = None,
    *,
    test: Any = None,
    optimizer: Any = RunSettings.method,
    score: Metric | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    **options: Unpack[Tuning],
) -> "Tuned":
    """Tunes a task in a subspace (IST).

    Args:
        data: A path, "hf:NAME", a `Dataset`, a data frame, a list of dicts, or a list of texts.
        labels: The label of each text, when `data` is a list of texts.
        test: Test rows in any form that `data` takes, or a pair (texts, labels). By default some are held out.
        optimizer: A name; or your own ask/tell optimizer, or a function that makes one from the start point.
        score: Your own measure to maximize, called with the predictions and each row's accepted answers.
        out: A run folder, which also makes the run resumable. By default nothing is written.
        options: The flags of `bbt-ipt ist`. `model` may be a loaded model.
    """
    if isinstance(optimizer, str):
        check_choice("optimizer", optimizer, OPTIMIZERS)
    method, own = (optimizer, None) if isinstance(optimizer, str) else ("custom", optimizer)
    settings = {**options, "method": method} | ({"loss": "metric"} if score else {})
    return _run(_paired(data, labels), test, settings, out, resume, optimizer=own, score_function=score)


def baseline(
    data: Any = DEFAULT_SAMPLE,
    labels: Sequence[Any] | None = None,
    *,
    method: str,
    test: Any = None,
    out: PathLike | None = None,
    resume: bool = False,
    **options: Unpack[Tuning],
) -> "Tuned":
    """Runs a baseline on the shots that `tune` would get. The arguments are `tune`'s."""
    check_choice("method", method, BASELINES)
    if options.get("calibrate") is (method == "zero-shot") and method in ("zero-shot", "calibrated"):
        raise BbtIptError("zero-shot is never calibrated and calibrated always is. Choose with --method alone.")
    return _run(_paired(data, labels), test, {**options, "method": method}, out, resume)


def _paired(data: Any, labels: Sequence[Any] | None) -> Any:
    return data if labels is None else {"text": list(data), "label": list(labels)}


NEW_FOLDER = Path("\0")
"""As `out`, the CLI's default: a fresh folder under runs/."""


def _run(data: Any, test: Any, options: Mapping[str, Any], out: PathLike | None, resume: bool, **more: Any) -> "Tuned":
    reading, placement, own = _sort(options, ReadOptions, Compute, RunSettings)
    settings, compute = RunSettings(**own), Compute(**placement)
    if resume and out is None:
        raise BbtIptError("resume needs out, the folder of the run.")
    test = _paired(*test) if isinstance(test, tuple) and len(test) == 2 and not isinstance(test[0], dict) else test
    task = load_task(data, test, ReadOptions(**reading), settings.seed)

    from bbt_ipt import running
    from bbt_ipt.jobs import Job
    from bbt_ipt.tuned import Tuned

    job = Job.plan(task, settings, compute, **more)
    with compute:
        if out is None:
            return Tuned(running.execute(job, compute), compute)
        folder = running.default_folder(job, compute, resume) if out is NEW_FOLDER else Path(out)
        return Tuned(running.run_in_folder(job, compute, folder, resume), compute, folder)


def load(run: PathLike, **placement: Unpack[Placement]) -> "Tuned":
    """Opens a run folder, an exported adapter, or a hub repository that holds either."""
    from bbt_ipt.tuned import Tuned

    return Tuned.load(run, **placement)


def learn_subspace(
    suite: PathLike = "samples",
    *,
    split: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    prompt_dir: PathLike | None = None,
    **options: Unpack[Learning],
) -> Path:
    """Learns a subspace from a suite of tasks (MSF), and returns its folder: `out`, or one under subspaces/."""
    reading, placement, own = _sort(options, ReadOptions, Compute, MsfSettings)
    settings, compute = MsfSettings(**own), Compute(**placement)
    entries = suites.find_tasks(suite, ReadOptions(**reading))
    names = suites.read_split(split)["train"] if split else list(entries)
    tasks = [entry.load(settings.seed) for entry in suites.pick(entries, names)]

    from bbt_ipt.msf import learning

    with compute:
        return learning.learn_subspace(tasks, settings, compute, _path(out), resume, _path(prompt_dir))


def _path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)


def sweep(
    tasks: Sequence[PathLike] = (),
    *,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] = (
        "zero-shot",
        "calibrated",
        "surrogate",
        "prompt-tuning",
    ),
    seeds: Sequence[int] = (0, 1, 2),
    suite: PathLike | None = None,
    split: PathLike | None = None,
    side: str = "test",
    out: PathLike = "runs/sweep",
    dry_run: bool = False,
    keep_weights: bool = False,
    **options: Unpack[Tuning],
) -> "SweepResult":
    """Runs tasks x methods x seeds into `out`, skipping finished cells and going on past failed ones.

    Args:
        tasks: Paths; or names in `suite`, by default all of them or the `side` of `split`.
        methods: Names; or a mapping from your own names to options, each with a "method".
    """
    from bbt_ipt import sweeping

    reading, placement, shared = _sort(options, ReadOptions, Compute, RunSettings)
    entries = suites.choose_tasks(tasks, suite, split, side, ReadOptions(**reading))
    variants = methods if isinstance(methods, Mapping) else {name: {} for name in methods}
    grid = sweeping.Sweep(entries, variants, seeds, shared, Path(out), keep_weights)
    with Compute(**placement) as compute:
        return grid.estimate(compute) if dry_run else grid.run(compute)


def compare(*folders: PathLike) -> "Comparison":
    """Compares every run found under the folders. It needs no model."""
    from bbt_ipt.comparison import Comparison

    return Comparison.of(folders)


def inspect(
    path: Any,
    *,
    test: Any = None,
    plot: PathLike | None = None,
    runs: Sequence[PathLike] = (),
    task: Any = None,
    **options: Unpack[Tuning],
) -> dict[str, Any]:
    """What was understood of a task, subspace or run.

    Args:
        plot: An image file for a subspace's map of tasks, or for a run's slice of the loss.
        runs: Runs to place on the map.
        task: The run's task, if it has moved since.
    """
    from bbt_ipt import inspection

    reading, placement, own = _sort(options, ReadOptions, Compute, RunSettings)
    with Compute(**placement) as compute:
        what = inspection.kind_of(path)
        if what == "subspace":
            return inspection.of_subspace(path, runs, _path(plot))
        if what == "run":
            return inspection.of_run(path, _path(plot), task, compute)
        settings = RunSettings(**own)
        return inspection.of_task(load_task(path, test, ReadOptions(**reading), settings.seed), settings, compute)


def rows_as_read(path: PathLike, test: PathLike | None = None, **options: Any) -> Iterator[dict[str, Any]]:
    return loading.rows_as_read(path, test, ReadOptions(**_sort(options, ReadOptions, Compute, RunSettings)[0]))


def serve(
    model: Any = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    limits: Mapping[str, int] | None = None,
    **placement: Any,
) -> None:
    """Serves one frozen model over HTTP until interrupted. The token, if any, is BBT_IPT_TOKEN."""
    try:
        from bbt_ipt import server
    except ModuleNotFoundError as error:
        raise BbtIptError(f"Serving needs {error.name}. Install the serve extra: pip install '.[serve]'.") from error
    server.serve(Compute(model, **placement), host, port, server.Limits(**(limits or {})))
