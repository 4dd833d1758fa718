"""The front door. Every command of the CLI is one of these functions, with flags for keywords."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, Unpack, cast

from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.records import Kind
from bbt_ipt.core.settings import MsfSettings, RunSettings, Settings, check_choice
from bbt_ipt.measures.metrics import Metric
from bbt_ipt.tasks import suites
from bbt_ipt.tasks.columns import ReadOptions
from bbt_ipt.tasks.loading import load_task, rows_as_read
from bbt_ipt.tasks.sources import DEFAULT_SAMPLE
from bbt_ipt.tuning import methods as method_table

if TYPE_CHECKING:
    from bbt_ipt.inference.tuned import Tuned
    from bbt_ipt.reports.comparison import Comparison
    from bbt_ipt.runner.sweep import SweepResult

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
    tune: str
    layers: int
    sentence_model: str


class Tuning(_Sampling, total=False):
    subspace: PathLike
    budget: int
    loss: str
    calibrate: bool
    readout: bool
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


class _Keywords(NamedTuple):
    reading: ReadOptions
    compute: Compute
    settings: dict[str, object]


def _split_keywords(options: Mapping[str, object], settings: type[Settings] = RunSettings) -> _Keywords:
    """Deals keywords out to what takes them. None stands for the default."""
    reading, placement = ({own.name for own in fields(cls) if own.name[0] != "_"} for cls in (ReadOptions, Compute))
    if unknown := set(options).difference(reading, placement, settings.model_fields):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")

    def given(names: Collection[str]) -> dict[str, Any]:
        return {k: str(v) if isinstance(v, Path) else v for k, v in options.items() if k in names and v is not None}

    return _Keywords(ReadOptions(**given(reading)), Compute(**given(placement)), given(settings.model_fields))


def tune(
    data: object = DEFAULT_SAMPLE,
    labels: Sequence[Any] | None = None,
    *,
    test: object = None,
    optimizer: object = "surrogate",
    score: Metric | None = None,
    out: PathLike | Literal[True] | None = None,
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
        out: A run folder, which also makes the run resumable; or True for a new one under runs/. By default nothing is
            written.
        options: The flags of `bbt-ipt ist`. `model` may be a loaded model.
    """
    if isinstance(optimizer, str):
        check_choice("optimizer", optimizer, method_table.optimizer_names())
    method, own = (optimizer, None) if isinstance(optimizer, str) else (method_table.OWN_OPTIMIZER, optimizer)
    settings = {**options, "method": method} | ({"loss": "metric"} if score else {})
    return _run(_paired(data, labels), test, settings, out=out, resume=resume, own_optimizer=own, score=score)


def baseline(
    data: object = DEFAULT_SAMPLE,
    labels: Sequence[Any] | None = None,
    *,
    method: str,
    test: object = None,
    out: PathLike | Literal[True] | None = None,
    resume: bool = False,
    **options: Unpack[Tuning],
) -> "Tuned":
    """Runs a baseline on the shots that `tune` would get. The arguments are `tune`'s."""
    check_choice("method", method, method_table.baseline_names())
    row = method_table.find_method(method)
    if row.needs == "scores" and {row.calibrates, options.get("calibrate")} == {True, False}:
        raise BbtIptError(
            f"{method} is {'always' if row.calibrates else 'never'} calibrated. Choose with --method alone."
        )
    if {row.reads_out, options.get("readout")} == {True, False}:
        raise BbtIptError(f"{method} {'is the' if row.reads_out else 'has no'} readout. Choose with --method alone.")
    return _run(_paired(data, labels), test, {**options, "method": method}, out=out, resume=resume)


def _paired(data: object, labels: Sequence[Any] | None) -> object:
    return data if labels is None else {"text": list(cast(Sequence[object], data)), "label": list(labels)}


def _run(
    data: object,
    test: object,
    options: Mapping[str, object],
    *,
    out: PathLike | Literal[True] | None,
    resume: bool,
    own_optimizer: object = None,
    score: Metric | None = None,
) -> "Tuned":
    reading, compute, given = _split_keywords(options)
    settings = RunSettings.given(**given)
    method_table.check_settings(settings)
    if resume and out is None:
        raise BbtIptError("resume needs out, the folder of the run.")
    test = _paired(*test) if isinstance(test, tuple) and len(test) == 2 and not isinstance(test[0], dict) else test
    task = load_task(data, test, reading, settings.seed)

    from bbt_ipt.inference.tuned import Tuned
    from bbt_ipt.runner import execution
    from bbt_ipt.runner.job import plan_job

    job = plan_job(task, settings, compute, own_optimizer=own_optimizer, score_function=score)
    with compute:
        if out is None:
            return Tuned(execution.execute(job, compute), compute)
        folder = execution.default_folder(job, compute, resume) if out is True else Path(out)
        return Tuned(execution.run_in_folder(job.continuing(folder), compute, folder, resume), compute, folder)


def load(run: PathLike, **placement: Unpack[Placement]) -> "Tuned":
    """Opens a run folder, an exported adapter, or a hub repository that holds either."""
    from bbt_ipt.inference.tuned import Tuned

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
    reading, compute, given = _split_keywords(options, MsfSettings)
    settings = MsfSettings.given(**given)
    entries = suites.find_tasks(suite, reading)
    names = suites.read_split(split)["train"] if split else list(entries)
    tasks = [entry.load(settings.seed) for entry in suites.pick(entries, names)]

    from bbt_ipt.msf import learning

    with compute:
        return learning.learn_subspace(
            tasks, settings, compute, out=_path(out), resume=resume, prompt_folder=_path(prompt_dir)
        )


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
    from bbt_ipt.runner.sweep import Sweep

    reading, compute, shared = _split_keywords(options)
    entries = suites.choose_tasks(tasks, suite, split, side, reading)
    variants = methods if isinstance(methods, Mapping) else {name: {} for name in methods}
    grid = Sweep(entries, variants=variants, seeds=seeds, shared=shared, out=Path(out), keep_weights=keep_weights)
    with compute:
        return grid.estimate(compute) if dry_run else grid.run(compute)


def sweep_file(path: PathLike, **keywords: Any) -> "SweepResult":
    """Runs the sweep that a TOML file describes. It takes `sweep`'s keywords, which win over the file's."""
    from bbt_ipt.runner.sweep_file import read_sweep_file, with_flags

    return sweep(**with_flags(read_sweep_file(Path(path)), keywords))


def compare(*folders: PathLike) -> "Comparison":
    """Compares every run found under the folders. It needs no model."""
    from bbt_ipt.reports.comparison import Comparison

    return Comparison.of(folders)


def inspect(
    path: object,
    *,
    test: object = None,
    rows: bool = False,
    plot: PathLike | Literal[True] | None = None,
    runs: Sequence[PathLike] = (),
    task: object = None,
    **options: Unpack[Tuning],
) -> dict[str, Any]:
    """What was understood of a task, subspace or run.

    Args:
        rows: Gives only a task's rows, as they were read, under "rows".
        plot: An image file for a subspace's map of tasks, or for a run's slice of the loss. True picks a name.
        runs: Runs to place on the map.
        task: The run's task, if it has moved since.
    """
    from bbt_ipt.reports import inspection

    reading, compute, given = _split_keywords(options)
    if rows:
        return {"type": "rows", "rows": list(rows_as_read(path, test, reading))}
    with compute:
        what = inspection.kind_of(path)
        if what == "task":
            settings = RunSettings.given(**given)
            return inspection.of_task(load_task(path, test, reading, settings.seed), settings, compute)
        drawn = "map" if what == "subspace" else "slice"
        image = Path(f"{Path(str(path)).resolve().name}-{drawn}.png") if plot is True else _path(plot)
        if what == "subspace":
            return inspection.of_subspace(str(path), runs, image)
        return inspection.of_run(str(path), image, task, compute)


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
        from bbt_ipt.backends import server
    except ModuleNotFoundError as error:
        raise BbtIptError(f"Serving needs {error.name}. Install the serve extra: pip install '.[serve]'.") from error
    server.serve(Compute(model, **placement), host, port, server.Limits(**(limits or {})))
