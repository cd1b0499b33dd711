import numpy as np
import pytest

from support.attacks import EPSILONS, get_linear_target
from unmask import Threat
from unmask.attacks import SquareAttack
from unmask.attacks.context import AttackContext
from unmask.attacks.driver import run_attack_loop
from unmask.attacks.shard import Shard
from unmask.core.criteria import UNTARGETED, compute_margins


@pytest.mark.parametrize("norm", EPSILONS)
def test_later_queries_resume_from_the_given_images_and_report_their_margins(norm):
    target = get_linear_target()
    x, labels = target.classifier.sample_examples(6)
    targets = np.full(len(x), UNTARGETED, np.int32)
    shard = Shard(np.arange(len(x)), x, labels.astype(np.int32), targets)
    context = AttackContext.create(target, Threat(norm, EPSILONS[norm] / 100), shard, seed=0)
    step = SquareAttack(steps=100).create_step(context)
    first = run_attack_loop(context, step.select_queries(0, 20), "square")
    second = run_attack_loop(context, step.select_queries(20, 100), "square", start=first.x)
    expected_margins = compute_margins(target.classifier.compute_logits(second.x)[:, None], labels, targets)
    np.testing.assert_allclose(second.margin, expected_margins[:, 0], atol=1e-5)
    assert (second.margin < first.margin).all()
    assert context.counter.forward_calls == 100 * len(x)
