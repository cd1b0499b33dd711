"""A classifier of thermometer-encoded images, trained on LS-PGA examples (Buckman et al., 2018)."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from keras import ops

from ...attacks.base import AttackStep, StepOutput
from ...attacks.ls_pga import LSPGA
from ...attacks.objective import AttackBatch, GradientEstimator
from ...core.backend import Tensor
from ...core.errors import require
from ...core.stage import Quantizer, find_stage
from ...defenses.thermometer import ThermometerEncoding
from ...models.weights import assign_weights
from ..classification import build_training_result, fit_classifier_adversarially, get_madry_config
from ..job import TrainingJob, TrainingResult
from ..schedule import OptimizerConfig

QUICK_CONFIG = OptimizerConfig(optimizer="muon", steps=1170, batch_size=128, learning_rate=0.03)
QUICK_RESNET20_CONFIG = replace(QUICK_CONFIG, steps=7800)
QUICK_ATTACK_STEPS = 3
REFERENCE_ATTACK_STEPS = 7


class _LabeledState(NamedTuple):
    x: Tensor
    inner: Any
    label: Tensor


@dataclass(frozen=True, kw_only=True)
class _PredictedLabelStep(AttackStep[_LabeledState, Any]):
    """LS-PGA against the class that the model predicts for the initial soft encoding, not the true class."""

    inner: AttackStep

    def get_hyperparameters(self, step_index: int) -> Any:
        return self.inner.get_hyperparameters(step_index)

    def init(
        self, estimator: GradientEstimator, batch: AttackBatch, start: Tensor, hyperparameters: Any
    ) -> _LabeledState:
        state = self.inner.init(estimator, batch, start, hyperparameters)
        found = find_stage(estimator.classifier, Quantizer)
        assert found is not None
        quantizer, network = found
        encoding = quantizer.encode_probabilities(ops.softmax(state.level_logits))
        logits = network.predict(encoding, batch.key, self.objective.options).logits
        return _LabeledState(state.x, state, ops.cast(ops.argmax(logits, axis=1), "int32"))

    def step(
        self,
        estimator: GradientEstimator,
        batch: AttackBatch,
        state: _LabeledState,
        keys: Tensor,
        hyperparameters: Any,
    ) -> StepOutput:
        batch = batch._replace(label=state.label)
        output = self.inner.step(estimator, batch, state.inner, keys, hyperparameters)
        return output._replace(state=_LabeledState(output.state.x, output.state, state.label))


def train(job: TrainingJob) -> TrainingResult:
    """Train on LS-PGA examples only. The quick scale starts from the `thermometer` weights.

    The quick `compact` model uses a short signed attack. Every other model uses the attack of the code
    of Athalye et al.: steps along the raw gradient, predicted labels, and batch statistics.

    Raises:
        ConfigError: The norm of `job.threat` is not linf.
    """
    require(
        job.threat.norm == "linf",
        f"defense=thermometer_adv is trained with an linf attack, but norm={job.threat.norm}. Omit norm.",
    )
    uses_reference_attack = job.is_full_scale or job.architecture != "compact"
    default_attack_steps = REFERENCE_ATTACK_STEPS if uses_reference_attack else QUICK_ATTACK_STEPS
    attack = LSPGA(steps=job.attack_steps or default_attack_steps, signed=not uses_reference_attack)
    step: AttackStep = attack.create_step()
    if uses_reference_attack:
        step = _PredictedLabelStep(objective=step.objective, steps=step.steps, inner=step)
    stage = ThermometerEncoding()
    model = job.create_model(channel_multiplier=stage.levels)
    initial_recipe = None if job.is_full_scale else "thermometer"
    if initial_recipe:
        assign_weights(model.weights, job.load_initial_weights(initial_recipe))
    quick_config = QUICK_RESNET20_CONFIG if job.architecture == "resnet20" else QUICK_CONFIG
    config = job.select_config(quick=quick_config, full=get_madry_config(job))
    fit_classifier_adversarially(
        job, model, config, attack_step=step, stage=stage, attacks_in_training_mode=uses_reference_attack
    )
    attack_entry = {
        "name": attack.name,
        "steps": attack.steps,
        "step_size": attack.step_size,
        "cooling": attack.annealing_factor,
        "signed": attack.signed,
        "labels": "predicted" if uses_reference_attack else "true",
        "batch_norm": "training" if uses_reference_attack else "inference",
        "threat": str(job.threat),
    }
    return build_training_result(job, model, stage=stage, started_from=initial_recipe, attack=attack_entry)
