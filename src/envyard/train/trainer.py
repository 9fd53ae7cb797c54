"""TRL's trainer, with envyard's evaluations, samples, metrics and state hooked into its loop."""

import shutil
from time import monotonic
from typing import Any

import transformers
from peft import PeftModel
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from envyard.policies.pretrained import load_model, load_tokenizer
from envyard.runs.curves import curves, read_metrics
from envyard.train.arguments import lora_config
from envyard.train.config import Config
from envyard.train.folder import TrainingFolder
from envyard.train.player import ModelPlayer
from envyard.train.rollouts import RolloutFunction, TrainingRollouts
from envyard.train.training_env import TrainingEnv, evaluate
from envyard.ui.charts import line_chart, side_by_side
from envyard.ui.progress import TrainingProgress
from envyard.util.files import replace_file, writing_to


class TrainerMixin(transformers.Trainer):  # type: ignore[misc]
    """Goes before either of TRL's trainers. `options` are that one's own."""

    def __init__(
        self,
        config: Config,
        args: Any,
        rollouts: TrainingRollouts,
        training_env: TrainingEnv,
        held_out: TrainingEnv | None,
        folder: TrainingFolder,
        **options: Any,
    ) -> None:
        tokenizer = load_tokenizer(config.model)
        # Small updates vanish in half precision, so only weights that are frozen are kept in it.
        loading = {"dtype": "bfloat16" if args.bf16 and config.lora_rank else "float32"}
        like = str(folder.checkpoint(folder.last_step())) if folder.last_step() else None
        model = load_model(config.model, like=like, **loading | (args.model_init_kwargs or {}))
        args.model_init_kwargs = None
        super().__init__(
            model,
            args=args,
            train_dataset=rollouts.dataset,
            processing_class=tokenizer,
            peft_config=lora_config(config, model.config.get_text_config() is not model.config),
            callbacks=[_Hooks(config, rollouts, training_env, folder)],
            **options,
        )
        self.remove_callback(PrinterCallback)
        self.rollouts, self._config, self._held_out, self._folder = rollouts, config, held_out, folder

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        self.control.should_evaluate = False
        if self._held_out is None:
            return {}
        step = self.state.global_step
        path = self._folder.run("evals", step) if self.is_world_process_zero() else None
        model = _name_at(step, self._config, self._folder)
        figures = evaluate(self._held_out, self._config, ModelPlayer(self, self._config), path, model)
        self.model.eval()  # which is how TRL tells an evaluation's line of metrics from a step's
        self.log(dict(figures))
        self.model.train()
        return figures

    def save_final(self) -> None:
        """The last checkpoint's model, whole, with any adapter merged into it."""
        folder = self._folder
        last, spare = str(folder.checkpoint(folder.last_step())), folder.path / ".final"
        if self._config.lora_rank:
            model = PeftModel.from_pretrained(
                load_model(self._config.model, "float32", like=last), last
            ).merge_and_unload()
        else:
            model = load_model(last, "auto")
        with writing_to(folder.final):
            # Rounding the merged weights would lose some of a short training, as most on a CPU are.
            dtype = model.dtype if self.args.use_cpu else self.model.get_input_embeddings().weight.dtype
            model.to(dtype).save_pretrained(spare)
            self.processing_class.save_pretrained(spare)
            shutil.rmtree(folder.final, ignore_errors=True)
            spare.rename(folder.final)


class Trainer(TrainerMixin, GRPOTrainer):  # type: ignore[misc]
    """Plays a step's episodes, and then learns from them."""

    def __init__(self, config: Config, args: Any, training_env: TrainingEnv, *rest: Any) -> None:
        rollouts = RolloutFunction(training_env, config)
        super().__init__(
            config, args, rollouts, training_env, *rest, reward_funcs=rollouts.reward, rollout_func=rollouts
        )
        self._fresh: Any = None

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        self._fresh = super()._generate_and_score_completions(inputs)
        return self._fresh

    def _prepare_inputs(self, batch: Any) -> Any:
        """TRL deals a step's rows out at random. A group shares its prompt, so it is kept together."""
        inputs, parts = super()._prepare_inputs(batch), self.args.steps_per_generation
        if self._fresh is None or parts != self.args.gradient_accumulation_steps:
            return inputs
        self._buffered_inputs, self._fresh = split_tensor_dict(self._fresh, parts), None
        return self._buffered_inputs[self._step % parts]


def _name_at(step: int, config: Config, folder: TrainingFolder) -> str:
    return f"local:{folder.checkpoint(step) if step else config.model}"


class _Hooks(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, config: Config, rollouts: TrainingRollouts, training_env: TrainingEnv, folder: TrainingFolder
    ) -> None:
        self._config, self._rollouts, self._env, self._folder = config, rollouts, training_env, folder
        self._progress = TrainingProgress(config.steps)
        self._began = monotonic()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        config, step = self._config, state.global_step

        def due(every: int) -> bool:
            return bool(every) and (step % every == 0 or step == config.steps)

        control.should_evaluate, control.should_save = due(config.eval.every), due(config.save_every)
        wants_samples = config.sample_every and (step == 1 or due(config.sample_every))
        if state.is_world_process_zero and wants_samples and self._rollouts.groups:
            self._env.save(
                self._folder.run("samples", step),
                self._rollouts.groups,
                self._began,
                model=_name_at(step - 1, config, self._folder),
                sampling_args={"max_tokens": config.max_tokens, "temperature": config.temperature},
                adaptive=True,
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not state.is_world_process_zero or "train_runtime" in logs:
            return
        line = {"step": state.global_step, **logs}
        line.pop("epoch", None)  # of a dataset that only counts batches
        if "loss" in logs:
            line["time/step"] = monotonic() - self._began
        self._folder.log(line)
        self._progress.show(line)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._rollouts.save_state(self._folder.checkpoint(state.global_step))
            self._folder.seal(state.global_step, self._config.keep_checkpoints)
            self._draw()

    def _draw(self) -> None:
        drawn = curves(read_metrics(self._folder.path))
        picture = side_by_side([line_chart(title, lines) for title, lines in drawn.items()])
        replace_file(self._folder.path / "curves.svg", picture.encode())
