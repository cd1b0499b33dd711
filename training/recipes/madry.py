"""Adversarial training on PGD examples (Madry et al., 2018, https://arxiv.org/abs/1706.06083)."""

from ...attacks.objective import Objective
from ...attacks.pgd_step import PGDStep
from ...models.weights import assign_weights
from ..classification import build_training_result, fit_classifier_adversarially, get_madry_config
from ..job import TrainingJob, TrainingResult
from ..schedule import OptimizerConfig

QUICK_MNIST_CONFIG = OptimizerConfig(optimizer="muon", steps=2340, batch_size=128, learning_rate=0.03)
QUICK_CIFAR10_CONFIG = OptimizerConfig(optimizer="muon", steps=3510, batch_size=256, learning_rate=0.04)
QUICK_MNIST_ATTACK_STEPS = 10
QUICK_CIFAR10_ATTACK_STEPS = 2
FULL_MNIST_ATTACK_STEPS = 40
FULL_CIFAR10_ATTACK_STEPS = 10
# Step sizes are fractions of epsilon. They are the paper's, unless the steps would sum to less than
# MIN_PATH_LENGTH.
DEFAULT_STEP_SIZE = 0.25
FULL_MNIST_STEP_SIZE = 1 / 30
MIN_PATH_LENGTH = 1.25


def _get_default_attack_steps(job: TrainingJob) -> int:
    if job.is_full_scale:
        return FULL_MNIST_ATTACK_STEPS if job.is_mnist else FULL_CIFAR10_ATTACK_STEPS
    return QUICK_MNIST_ATTACK_STEPS if job.is_mnist else QUICK_CIFAR10_ATTACK_STEPS


def train(job: TrainingJob) -> TrainingResult:
    """Train a classifier on PGD examples only. The quick scale starts from the `plain` weights."""
    attack_steps = job.attack_steps or _get_default_attack_steps(job)
    paper_step_size = FULL_MNIST_STEP_SIZE if job.is_full_scale and job.is_mnist else DEFAULT_STEP_SIZE
    step_size = max(MIN_PATH_LENGTH / attack_steps, paper_step_size)
    attack_step = PGDStep(
        objective=Objective(loss="log_odds"), steps=attack_steps, step_size=step_size, init_scale=1.0
    )
    model = job.create_model()
    initial_recipe = None if job.is_full_scale else "plain"
    if initial_recipe:
        assign_weights(model.weights, job.load_initial_weights(initial_recipe))
    quick_config = QUICK_MNIST_CONFIG if job.is_mnist else QUICK_CIFAR10_CONFIG
    config = job.select_config(quick=quick_config, full=get_madry_config(job))
    fit_classifier_adversarially(job, model, config, attack_step=attack_step)
    attack_entry = {"name": "pgd", "threat": str(job.threat), "steps": attack_steps, "step_size": step_size}
    return build_training_result(job, model, started_from=initial_recipe, attack=attack_entry)
