"""Every command of the CLI is one of these functions, with flags for keywords."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bbt_ipt.api.keywords import PLACEMENT, PathLike, split_keywords
from bbt_ipt.api.planning import plan_call
from bbt_ipt.backends.compute import Compute
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.msf_settings import MsfSettings
from bbt_ipt.core.progress import log
from bbt_ipt.core.run_settings import SubspaceSettings
from bbt_ipt.core.settings import SAMPLE_PROMPT, check_choice
from bbt_ipt.measures.metrics import Metric
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.store import folders
from bbt_ipt.tasks import suites
from bbt_ipt.tasks.loading import load_task, rows_as_read
from bbt_ipt.tasks.objects import paired
from bbt_ipt.tasks.sources import DEFAULT_SAMPLE
from bbt_ipt.tuning import methods as method_table

if TYPE_CHECKING:
    from bbt_ipt.inference.evaluation import Evaluation
    from bbt_ipt.inference.tuned import Tuned
    from bbt_ipt.reports.comparison import Comparison
    from bbt_ipt.runner.sweep import SweepResult


_OF_ANSWERING = ("max_new_tokens", "reward", "reward_weights")


def tune(
    data: object = DEFAULT_SAMPLE,
    labels: object = None,
    *,
    test: object = None,
    optimizer: object = "surrogate",
    score: Metric | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    out: PathLike | Literal[True] | None = None,
    resume: bool = False,
    finish: bool = False,
    **options: Any,
) -> "Tuned":
    """Tunes a task in a subspace (IST).

    Args:
        data: A path, "hf:NAME", a `Dataset`, a data frame, a list of dicts, or a list of texts.
        labels: The label of each text, when `data` is a list of texts.
        test: Test rows in any form that `data` takes, or a pair (texts, labels). By default some are held out.
        optimizer: A name; or your own ask/tell optimizer, or a function that makes one from the start point.
        score: Your own measure to maximize, called with the predictions and each row's accepted answers.
        callback: Is called after each population, with a dict of figures to log.
        out: A run folder, which also makes the run resumable; or True for a new one under runs/. By default nothing is
            written.
        finish: Ends a search that was stopped, with its best result so far.
        options: The flags of `bbt-ipt ist`. `model` may be a loaded model, and `reward` a function or a list.
    """
    method, custom = _optimizer_of(optimizer, options)
    if score and options.get("loss") not in (None, "metric"):
        log.warning("Your score function is what the search follows, so loss has no effect.")
    settings = {**options, "method": method} | ({"loss": "metric"} if score else {})
    return plan_call(data, labels, test, settings, user_code=UserCode(custom, score, callback)).run(out, resume, finish)


def _optimizer_of(optimizer: object, options: Mapping[str, Any]) -> tuple[str, object]:
    """The method's name, and the user's own optimizer if it is that."""
    if "method" in options and optimizer != "surrogate":
        raise BbtIptError("method is another name for optimizer here. Give one of them.")
    optimizer = options.get("method") or optimizer
    if not isinstance(optimizer, str):
        return method_table.OWN_OPTIMIZER, optimizer
    check_choice("optimizer", optimizer, method_table.optimizer_names())
    return optimizer, None


def bake(
    prompt: str | Path = SAMPLE_PROMPT,
    *,
    questions: object = None,
    test: object = None,
    optimizer: object = "surrogate",
    backprop: bool = False,
    callback: Callable[[dict[str, Any]], object] | None = None,
    out: PathLike | Literal[True] | None = None,
    resume: bool = False,
    finish: bool = False,
    **options: Any,
) -> "Tuned":
    """Bakes a system prompt into a LoRA, with no data and no backprop. The other arguments are `tune`'s.

    Args:
        prompt: Its text, or the `Path` of its file.
        questions: Requests of your own, in any form that `tune` reads. They are added to those that the model writes.
        test: Questions to test on, in place of some that the model writes.
        backprop: Runs the rival, which distils the same answers into a LoRA by backprop.
    """
    if backprop and optimizer != "surrogate":
        raise BbtIptError("--backprop trains a LoRA, and searches nothing. Leave out --optimizer.")
    method, custom = ("lora", None) if backprop else _optimizer_of(optimizer, options)
    user_code = UserCode(custom, None, callback)
    planned = plan_call(questions, None, test, {**options, "method": method}, user_code=user_code, prompt=prompt)
    return planned.run(out, resume, finish)


def baseline(
    data: object = DEFAULT_SAMPLE,
    labels: object = None,
    *,
    method: str,
    test: object = None,
    out: PathLike | Literal[True] | None = None,
    resume: bool = False,
    **options: Any,
) -> "Tuned":
    """Runs a baseline on the shots that `tune` would get. The arguments are `tune`'s."""
    check_choice("method", method, method_table.baseline_names())
    row = method_table.find_method(method)
    if row.needs == "passes" and {row.calibrates, options.get("calibrate")} == {True, False}:
        raise BbtIptError(
            f"{method} is {'always' if row.calibrates else 'never'} calibrated. Choose with --method alone."
        )
    if {row.reads_out, options.get("readout")} == {True, False}:
        raise BbtIptError(f"{method} {'is the' if row.reads_out else 'has no'} readout. Choose with --method alone.")
    return plan_call(data, labels, test, {**options, "method": method}).run(out, resume)


def estimate(
    data: object = DEFAULT_SAMPLE,
    labels: object = None,
    *,
    method: str = "surrogate",
    test: object = None,
    prompt: str | Path | None = None,
    questions: object = None,
    **options: Any,
) -> dict[str, Any]:
    """The time and memory that a run would take here, from timing a few rows. With `prompt`, it is that of `bake`."""
    check_choice("method", method, (*method_table.optimizer_names(), *method_table.baseline_names()))
    rows = data if prompt is None else questions
    planned = plan_call(rows, labels, test, {**options, "method": method}, prompt=prompt)
    with planned.compute:
        return asdict(planned.estimate())


def load(run: PathLike, **placement: Any) -> "Tuned":
    """Opens a run folder, an exported adapter, or a hub repository that holds either.

    Besides where the model runs, it takes `max_new_tokens`, and `reward` for evaluating with functions of your own.
    """
    from bbt_ipt.inference.tuned import Tuned

    return Tuned.load(run, **placement)


def export(
    source: PathLike | None, out: PathLike, *, format: str = "peft", test: object = None, **placement: Any
) -> str:
    """Writes a run as `Tuned.export` does, or a subspace as GGUF LoRAs. None stands for the one shipped for `model`.

    Returns what to do next, which for a subspace ends with the command that starts llama-server.
    """
    from bbt_ipt.backends.compute import Compute
    from bbt_ipt.inference.exporting.as_gguf import write_basis
    from bbt_ipt.store import subspaces

    if source is not None and not subspaces.is_subspace(source):
        with closing(load(source, **placement)) as tuned:
            tuned.export(out, format=format, test=test)
        return f"Wrote {out}. {f'{out}.md' if format == 'gguf' else 'Its README.md'} shows how to use it."
    if format != "gguf" or not (source or placement.get("model")):
        raise BbtIptError("Name a run to export. A subspace, or --model for its shipped one, needs --format gguf.")
    subspace = subspaces.load_subspace(source) if source else subspaces.shipped_styles(placement["model"])
    command = write_basis(subspace, Path(out), Compute(**placement))
    return f"Wrote {subspace.dim} LoRAs to {out}. Give -m the model's own GGUF file, and start the server:\n{command}"


def evaluate(run: "PathLike | Tuned", data: object = None, labels: object = None, **options: Any) -> "Evaluation":
    """Scores a run on labelled rows. It takes the keywords of `load` and of `Tuned.evaluate`."""
    if not isinstance(run, str | Path):
        return run.evaluate(data, labels, **options)
    placement = {name: options.pop(name) for name in (*PLACEMENT, *_OF_ANSWERING) if name in options}
    with closing(load(run, **placement)) as tuned:
        return tuned.evaluate(data, labels, **options)


def learn_subspace(
    suite: PathLike = "samples",
    *,
    split: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    prompt_dir: PathLike | None = None,
    tasks: Sequence[PathLike] = (),
    style: Any = (),
    **options: Any,
) -> Path:
    """Learns a subspace from a suite of tasks (MSF), and returns its folder: `out`, or one under subspaces/.

    Args:
        suite: A folder or manifest of tasks; or "styles", which needs no data.
        tasks: More tasks, as paths.
        style: More styles for "styles": functions that rewrite an answer, or their names as FILE.py:FUNCTION.
    """
    read_options, compute, given, _ = split_keywords(options, MsfSettings.model_fields)
    settings = MsfSettings.given(**given)
    is_own_output = any((Path(suite) / name).is_file() for name in (folders.CONFIG, folders.SUBSPACE_RECORD))
    of_styles = suite == "styles" and (is_own_output or not any(Path(suite).glob("[!.]*")))
    if (style and not of_styles) or (split and of_styles):
        raise BbtIptError("--style goes with `msf styles`, and --split with a suite of tasks. Leave one out.")
    entries = {} if of_styles else suites.find_tasks(suite, read_options)
    picked = suites.pick(entries, suites.read_split(split)["train"] if split else list(entries))
    picked += suites.choose_tasks(tasks, None, None, "train", read_options) if tasks else []
    loaded = [entry.load(settings.seed) for entry in picked]
    from bbt_ipt.msf import learning
    from bbt_ipt.msf.styles import STYLES, users_style

    styles = [*STYLES, *map(users_style, style if isinstance(style, list | tuple) else [style])] if of_styles else []
    with compute:
        return learning.learn_subspace(
            loaded, settings, compute, out=_path(out), resume=resume, prompt_folder=_path(prompt_dir), styles=styles
        )


def get_tasks(folder: PathLike, *, tasks: Sequence[str] = (), clones: PathLike | None = None) -> Path:
    """Builds the gym of public tasks in `folder`, and returns it. A second call goes on where the first stopped.

    Args:
        tasks: Only these; by default all.
        clones: A folder of git clones of the sources, each under its own name. The others are downloaded.
    """
    from bbt_ipt.tasks.gym import building, catalogue

    building.build_gym(catalogue.catalogue(), Path(folder), _path(clones), [tasks] if isinstance(tasks, str) else tasks)
    return Path(folder)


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
    test: PathLike | None = None,
    out: PathLike = "runs/sweep",
    dry_run: bool = False,
    keep_weights: bool = False,
    **options: Any,
) -> "SweepResult":
    """Runs tasks x methods x seeds into `out`, skipping finished cells and going on past failed ones.

    Args:
        tasks: Paths; or names in `suite`, by default all of them or the `side` of `split`.
        test: The test rows, if there is one task.
        methods: Names; or a mapping from your own names to options, each with a "method".
    """
    from bbt_ipt.runner.sweep import Sweep

    read_options, compute, shared, rewards = split_keywords(options)
    if side != "test" and not split:
        log.warning("--side is a side of --split, and has no effect without it.")
    entries = suites.choose_tasks(tasks, suite, split, side, read_options)
    if test is not None:
        if len(entries) > 1:
            raise BbtIptError("--test goes with one task. For several, give each its test file in a manifest.")
        entries = [replace(entries[0], test=str(test))]
    variants = methods if isinstance(methods, Mapping) else {name: {} for name in methods}
    grid = Sweep(
        entries,
        variants=variants,
        seeds=seeds,
        shared=shared,
        out=Path(out),
        keep_weights=keep_weights,
        rewards=rewards,
    )
    with compute:
        return grid.estimate(compute) if dry_run else grid.run(compute)


def sweep_file(path: PathLike, **keywords: Any) -> "SweepResult":
    """Runs the sweep that a TOML file describes. It takes `sweep`'s keywords, which win over the file's."""
    from bbt_ipt.runner.sweep_file import read_sweep_file, with_flags

    return sweep(**with_flags(read_sweep_file(Path(path)), keywords))


def compare(*folders: PathLike, pairs: Sequence[Sequence[str]] = ()) -> "Comparison":
    """Compares every run found under the folders. It needs no model.

    `data` pairs every two methods. `pairs` names those that the tables show, each as two of the tables' names.
    """
    from bbt_ipt.reports.comparison import Comparison

    return Comparison.of(folders, pairs)


def inspect(
    path: object,
    *,
    test: object = None,
    rows: bool = False,
    plot: PathLike | Literal[True] | None = None,
    runs: Sequence[PathLike] = (),
    task: object = None,
    **options: Any,
) -> dict[str, Any]:
    """What was understood of a task, subspace or run.

    Args:
        rows: Gives only a task's rows, as they were read, under "rows".
        plot: An image file for a subspace's map of tasks, or for a run's slice of the loss. True picks a name.
        runs: Runs to place on the map.
        task: The run's task, if it has moved since.
    """
    from bbt_ipt.reports import inspection

    read_options, compute, given, _ = split_keywords(options)
    what = "rows" if rows else inspection.kind_of(path)
    test = paired(test)
    named = {"test": test, "runs": runs or None, "task": task, "plot": None if plot is True else plot, **options}
    inspection.check_applies(what, {name for name, value in named.items() if value is not None})
    if rows:
        return {"type": "rows", "rows": list(rows_as_read(path, test, read_options))}
    with compute:
        if what == "task":
            settings = SubspaceSettings.given(**{name: given[name] for name in set(given) & inspection.FRAMING})
            return inspection.of_task(load_task(path, test, read_options, settings.seed), settings, compute)
        drawn = "map" if what == "subspace" else "slice"
        image = Path(f"{Path(str(path)).resolve().name}-{drawn}.png") if plot is True else _path(plot)
        if what == "subspace":
            return inspection.of_subspace(str(path), runs, image)
        return inspection.of_run(str(path), image, task, compute)


def serve(
    model: Any = None,
    *,
    run: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    limits: Mapping[str, int] | None = None,
    **placement: Any,
) -> None:
    """Serves one frozen model's scores over HTTP, or with `run` that run's predictions, until interrupted.

    The token, if any, is BBT_IPT_TOKEN.
    """
    try:
        from bbt_ipt.backends import server
        from bbt_ipt.inference import endpoint
    except ModuleNotFoundError as error:
        raise BbtIptError(f"Serving needs {error.name}. Install the serve extra: pip install '.[serve]'.") from error
    within = server.Limits(**(limits or {}))
    if run is None:
        return server.serve(Compute(model, **placement), host, port, within)

    from bbt_ipt.inference.answering import Answerer
    from bbt_ipt.store.runs import read_run

    method_table.warn_of_idle({"max_population"} if "population" in (limits or {}) else (), "--run")
    saved = read_run(run)
    endpoint.serve(Answerer(saved, Compute.for_run(saved.record.model, model=model, **placement)), host, port, within)
