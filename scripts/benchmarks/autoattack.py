"""Compare `auto` with standard AutoAttack on the same PyTorch module and images, both in float32.

    python scripts/benchmarks/autoattack.py defense=madry n=500
    python scripts/benchmarks/autoattack.py model=torch model.path=mine.py:build dataset=mnist epsilon=0.3

The time of `auto` includes its gradient checks and scoring. A pass is one image going forward or backward.
"""

import numpy as np
from benchmark_utils import ReplayAttack, Row, create_parser, load_run_spec, print_table, time_call

from unmask import Result, configure_process, evaluate
from unmask.harness.config.run_spec import RunSpec

WARM_UP_IMAGE_COUNT = 2


def get_robust_mask(result: Result) -> np.ndarray:
    return result.arrays["adv_pred"][:, 0] == result.arrays["label"]


def compare_with_autoattack(run_spec: RunSpec) -> Row:
    from torch_reference_model import PassCounter, load_torch_module, run_standard_autoattack

    from unmask.core.backend.active import backend

    x = run_spec.dataset.to_float32()
    labels = run_spec.dataset.labels
    threat = run_spec.threat
    module = PassCounter(load_torch_module(run_spec))
    # Imports, and the initialization of PyTorch, count for neither side.
    evaluate(module, x[:WARM_UP_IMAGE_COUNT], labels[:WARM_UP_IMAGE_COUNT], threat, attack="fgsm")

    module.pass_count = 0
    auto_result, auto_seconds = time_call(evaluate, module, x, labels, threat)
    auto_pass_count = module.pass_count
    module.pass_count = 0
    with backend.use_full_precision():
        examples, autoattack_seconds = time_call(
            run_standard_autoattack, module, x, labels, norm=threat.norm, epsilon=threat.epsilon
        )
    autoattack_pass_count = module.pass_count

    is_robust_to_auto = get_robust_mask(auto_result)
    is_robust_to_autoattack = get_robust_mask(
        evaluate(module, x, labels, threat, attack=ReplayAttack([examples]))
    )
    return {
        "threat": threat,
        "n": len(x),
        "robust under auto": is_robust_to_auto.sum(),
        "robust under AutoAttack": is_robust_to_autoattack.sum(),
        "misclassified only by AutoAttack": (is_robust_to_auto & ~is_robust_to_autoattack).sum(),
        "auto, s": auto_seconds,
        "AutoAttack, s": autoattack_seconds,
        "speedup": autoattack_seconds / auto_seconds,
        "auto, passes": auto_pass_count,
        "AutoAttack, passes": autoattack_pass_count,
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("overrides", nargs="*", help="settings of the command line, such as n=500")
    run_spec = load_run_spec(*parser.parse_args().overrides, "backend=torch")
    configure_process("torch")
    print_table([compare_with_autoattack(run_spec)])


if __name__ == "__main__":
    main()
