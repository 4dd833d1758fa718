"""One method on one task with one seed: all that it needs, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from bbt_ipt.core.run_settings import Budgeted, ModelSettings, RunSettings, SubspaceSettings, TuningSettings
from bbt_ipt.core.settings import BAKING_MODEL, CHAT_MODEL
from bbt_ipt.runner.user_code import UserCode
from bbt_ipt.store.runs import Run
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tasks.task import Task
from bbt_ipt.tuning.methods import MethodRow, find_method


@dataclass(frozen=True, kw_only=True)
class Plan:
    task: Task
    settings: Any
    """The method's own, with the defaults that depend on the task and the subspace filled in."""
    asked: RunSettings
    subspace: Subspace | None
    """The named or shipped one, if any. Baselines take their template and prompt length from it."""
    kind: str | None = None
    """Of the subspace, for a method that searches one. An adapter for generation is a "lora"."""
    init: Run | None = None
    user_code: UserCode = field(default_factory=UserCode)
    label: str | None = None
    keep_weights: bool = True
    model_begun_as: str | None = None
    finishes: bool = False
    """Whether a resumed search ends where it was stopped."""

    @property
    def row(self) -> MethodRow:
        return find_method(self.settings.method)

    @property
    def budget(self) -> int:
        """0 for a method that has none."""
        return (self.settings.budget or 0) if isinstance(self.settings, Budgeted) else 0

    @property
    def reads_out(self) -> bool:
        return isinstance(self.settings, ModelSettings) and bool(self.settings.readout)

    @property
    def measures(self) -> bool:
        """Whether it measures directions."""
        return isinstance(self.settings, SubspaceSettings) and bool(self.settings.measure)

    @property
    def loss(self) -> str | None:
        return self.settings.loss if isinstance(self.settings, TuningSettings) else None

    @property
    def default_model(self) -> str | None:
        if self.init:
            return self.init.record.model.name
        if self.subspace:
            return self.subspace.model.name
        if self.task.prompt:
            return BAKING_MODEL
        return CHAT_MODEL if self.task.is_chat else None
