"""Writing a run. Evaluations, re-scorings and training's saved runs all go through `RunWriter`."""

from time import monotonic

from envyard.core.types import EnvError, Rollout
from envyard.runs.env_log import EnvLog
from envyard.runs.metadata import Metadata
from envyard.runs.run import Run
from envyard.runs.secrets import Secrets
from envyard.runs.store import RunFolder
from envyard.runs.summary import Tally
from envyard.util.text import log
from envyard.workers.handle import Handle


class RunWriter:
    """Counts rollouts as they come, and saves them in `folder`; without one, it may `keep` them in memory.

    Call `add`, then `summarize` if the run got to its end, and then `finish`.
    """

    def __init__(
        self,
        run: Metadata,
        handle: Handle,
        folder: RunFolder | None,
        env_log: EnvLog | None = None,
        keep: bool = False,
    ) -> None:
        description = handle.description
        run.has_group_rewards, run.pass_threshold = description.has_group_rewards, description.pass_threshold
        if run.mix or description.pass_metric:
            parts = description.parts.values()
            run.pass_rules = {each.module or "": (each.pass_metric, each.pass_threshold) for each in parts}
        self.tally = Tally(
            run.num_examples or 0,
            run.rollouts_per_example,
            run.metric,
            description.passes,
            run.price or None,
            description.pass_metric,
            description.has_summary,
        )
        self._run, self._handle, self._folder = run, handle, folder
        self._secrets, self._began = Secrets.of(run), monotonic()
        self._kept: list[Rollout] | None = [] if keep and folder is None else None
        if folder:
            folder.begin(run, self._secrets)
            if env_log:
                env_log.save_in(folder.path)

    def add(self, rollouts: list[Rollout]) -> None:
        if self._folder:
            self._folder.append(rollouts)
        elif self._kept is not None:
            self._kept += rollouts
        for rollout in rollouts:
            self.tally.add(rollout)

    async def summarize(self) -> None:
        """Ask the environment for its own figures."""
        self.tally.close()
        try:
            if self.tally.groups:
                self.tally.figures = await self._handle.summarize(self.tally.groups)
        except EnvError as error:
            log.warning("The environment's own figures are missing: %s", error)

    def result(self) -> Run:
        tally = self.tally
        shown = [each and self._secrets.without(each) for each in (tally.sample, tally.first_error)]
        kept = self._kept and sorted(self._kept, key=lambda each: (each.example_id, each.rollout_index))
        return Run(tally.summary(), self._folder.path if self._folder else None, shown[0], shown[1], kept)

    def finish(self) -> Run:
        """Write the summary. Raises `UsageError` if the disk is full."""
        result = self.result()
        self._run.conclude(result.summary, monotonic() - self._began)
        self._run.tools = (result.sample and result.sample.tool_defs) or None
        if self._folder:
            self._folder.finish(self._run)
        return result
