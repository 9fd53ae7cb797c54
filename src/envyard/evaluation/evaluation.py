"""One evaluation from start to end: open the environment, the policy and the folder; play; sum up."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, closing, nullcontext
from pathlib import Path
from time import monotonic

from envyard.core.environment import Environment
from envyard.core.errors import UsageError, suggest
from envyard.core.types import EnvError, Rollout
from envyard.evaluation import settings
from envyard.evaluation.options import EnvLike, ModelLike, Options, load_dotenv
from envyard.evaluation.own_runner import run_own
from envyard.evaluation.resume import Plan
from envyard.modules.find import Module
from envyard.policies.base import Policy
from envyard.policies.budget import Budgeted
from envyard.policies.choose import choose_policy
from envyard.policies.scripted import FunctionPolicy
from envyard.rollout.opening import open_environment
from envyard.rollout.scheduler import Scheduler, summarize
from envyard.rollout.sources import Adaptive, InOrder
from envyard.runs.envlog import EnvLog
from envyard.runs.metadata import Metadata
from envyard.runs.run import Run, RunStopped, examples_from, how_to_resume
from envyard.runs.secrets import Secrets
from envyard.runs.store import RunFolder, check_unused, read_metadata
from envyard.runs.summary import Summary, Tally
from envyard.ui.progress import show_progress
from envyard.workers.handle import Handle
from envyard.workers.in_process import InProcess
from envyard.workers.mixed import AnyHandle

log = logging.getLogger("envyard")

_RESHAPING = ("num_examples", "rollouts_per_example", "metric")


class Evaluation:
    def __init__(
        self, env: EnvLike | None, model: ModelLike | None, options: Options, keep_unsaved: bool
    ) -> None:
        self._env, self._model, self._options = env, model, options
        self._unsaved: list[Rollout] | None = [] if keep_unsaved and options.get("save") is False else None
        self._path: Path | None = None
        self._folder: RunFolder | None = None
        self._was: Metadata | None = None
        self._stack = AsyncExitStack()

    async def run(self) -> Run:
        load_dotenv()
        async with self._stack:
            if (resume := self._options.get("resume")) is None:
                module = self._begin()
            elif finished := self._reopen(Path(resume)):
                return finished
            else:
                module = settings.revive(self._run, self._env, self._model)
            try:
                handle, policy = await self._open(module)
            except EnvError as error:
                cause = error.failure.message if error.failure.error == UsageError.__name__ else error
                raise UsageError(f"{self._run.env_id}: {cause}") from error
            if budget := self._options.get("token_budget"):
                policy = Budgeted(policy, budget)
            return await (self._play_own if self._run.has_eval_runner else self._play)(handle, policy)

    def _begin(self) -> Module | None:
        self._run, module = settings.new_run(self._env, self._model, self._options)
        self._plan = Plan(self._run, None)
        chosen = self._options.get("output_dir")
        if self._options.get("save") is not False:
            self._path = Path(chosen or settings.default_folder(self._run, module)).expanduser()
            check_unused(self._path)
        elif chosen is not None:
            raise UsageError("-o names a folder to save the run in, but --no-save is given.")
        return module

    def _reopen(self, path: Path) -> Run | None:
        """Take up a saved run. If it has nothing left to do, that is the result."""
        read_metadata(path)  # before a lock file is left in what may be no run
        self._path, self._folder = path, self._lock(path, new=False)
        was = self._was = read_metadata(path)
        run = self._run = settings.resumed_run(was, self._env, self._model, self._options)
        self._plan = Plan(run, self._folder)
        if was.has_eval_runner:
            if not was.summary or not was.summary.is_complete or run != was:
                raise UsageError("A run that the environment's eval_runner made cannot be resumed.")
            return Run(was.summary, path)
        asks_for_more = any(getattr(run, name) != getattr(was, name) for name in _RESHAPING)
        if asks_for_more or not was.summary or not was.summary.is_complete or not self._plan.is_finished():
            return None
        sample = next(self._plan.kept(), None)
        self._folder.tidy()
        return Run(was.summary, path, sample)

    def _lock(self, path: Path, new: bool) -> RunFolder:
        return self._stack.enter_context(closing(RunFolder(path, new)))

    async def _open(self, module: Module | None) -> tuple[AnyHandle, Policy]:
        """Everything that can be refused is tried before anything is written."""
        run = self._run
        secrets = self._secrets = Secrets.of(run)
        env_log = EnvLog(secrets, keep=self._path is not None)
        connecting = asyncio.create_task(self._connect(module, env_log))
        try:
            await asyncio.sleep(0)  # the module's process starts, and loads while the policy is imported
            policy = self._choose_policy()
            self._stack.push_async_callback(policy.close)
            handle = await connecting
        finally:
            connecting.cancel()
            await asyncio.gather(connecting, return_exceptions=True)
        settings.check_against(run, handle.description)
        self._source = (Adaptive if run.adaptive else InOrder)(handle, run)
        if self._was and self._path:
            self._source.restore(self._path, self._plan.saved())
            await self._plan.check_tasks(handle, self._source, self._was)
        await settings.count_tasks(run, handle)
        await policy.start()
        if self._path:
            self._folder = self._folder or self._lock(self._path, new=True)
            self._folder.begin(run, secrets)
            env_log.save_in(self._path)
        return handle, policy

    async def _connect(self, module: Module | None, env_log: EnvLog) -> AnyHandle:
        source = self._env if isinstance(self._env, Environment) else module
        handle = await open_environment(self._run, source, self._stack, env_log.write)
        if handle.description.has_eval_runner and module and self._run.workers != 0:
            # The runner needs the environment and the policy side by side.
            self._run.workers = 0
            return await self._connect(module, env_log)
        return handle

    def _choose_policy(self) -> Policy:
        run = self._run
        if callable(self._model):
            return FunctionPolicy(self._model)
        folder = os.path.join(run.cwd, run.model.removeprefix("local:"))
        model = f"local:{folder}" if run.model.startswith("local:") and os.path.isdir(folder) else run.model
        patience = run.retries, run.timeout
        return choose_policy(model, run.base_url, run.api_key_var, run.sampling_args, *patience)

    async def _play(self, handle: AnyHandle, policy: Policy) -> Run:
        run, about = self._run, handle.description
        tally = self._tally = Tally(run.num_examples or 0, run.rollouts_per_example, run.metric, about)
        for rollout in self._plan.kept():
            tally.add(rollout)
        watched = self._options.get("progress") is not False and not policy.one_at_a_time
        concurrency = 1 if policy.one_at_a_time else min(run.concurrency, tally.total)
        scheduler = Scheduler(handle, policy, self._source.task, run.seed, self._take)
        began = monotonic()
        try:
            with show_progress(tally, f"{run.env_id}, {run.model}") if watched else nullcontext():
                await scheduler.run(self._plan.groups(), concurrency)
        except UsageError as stop:
            raise RunStopped(str(stop), self._conclude(tally.summary(), began, stopped=True)) from None
        except BaseException:
            self._conclude(tally.summary(), began, stopped=True)
            if self._path:
                log.warning("%s", how_to_resume("eval", self._path))
            raise
        result = self._conclude(await summarize(self._tally, handle), began, stopped=False)
        if run.metric and tally.scored and run.metric not in result.summary.avg_metrics:
            hint = suggest(run.metric, result.summary.avg_metrics)
            why = f'No rollout has the metric "{run.metric}". {hint} Name another with --metric.'
            raise RunStopped(why, result)
        return result

    async def _play_own(self, handle: AnyHandle, policy: Policy) -> Run:
        run, began = self._run, monotonic()
        assert isinstance(handle, Handle) and isinstance(handle.site, InProcess)
        rollouts = await run_own(handle.site.env, policy, run)
        run.num_examples = 1 + max(rollout.example_id for rollout in rollouts)
        run.rollouts_per_example = 1 + max(rollout.rollout_index for rollout in rollouts)
        self._tally = Tally(run.num_examples, run.rollouts_per_example, run.metric, handle.description)
        self._tally.total = len(rollouts)
        self._take(rollouts)
        return self._conclude(await summarize(self._tally, handle), began, stopped=False)

    def _take(self, rollouts: list[Rollout]) -> None:
        if self._folder:
            self._folder.append(rollouts, replacing=bool(self._plan.index))
        elif self._unsaved is not None:
            self._unsaved += rollouts
        for rollout in rollouts:
            self._tally.add(rollout)
            self._source.observe(rollout)

    def _conclude(self, summary: Summary, began: float, stopped: bool) -> Run:
        tally = self._tally
        summary.levels.update(self._source.levels())
        self._run.conclude(summary, monotonic() - began)
        self._run.tools = (tally.sample and tally.sample.tool_defs) or None
        if self._unsaved:
            self._unsaved.sort(key=lambda rollout: (rollout.example_id, rollout.rollout_index))
        result = Run(summary, self._path, *examples_from(tally, self._secrets), self._unsaved)
        if self._folder:
            try:
                self._source.save(self._folder.path)
                self._folder.finish(self._run)
            except UsageError as error:
                if not stopped:  # else this is the same full disk, and the first reason is the better one
                    raise RunStopped(str(error), result) from None
        return result
