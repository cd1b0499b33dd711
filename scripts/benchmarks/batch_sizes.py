"""Time a gradient step of `madry` for each batch size from 1 to 8.

python scripts/benchmarks/batch_sizes.py --backend tensorflow
"""

import numpy as np
from benchmark_utils import (
    create_parser,
    load_run_spec,
    load_undefended_classifier,
    measure_min_seconds,
    print_table,
)

from unmask import configure_process
from unmask.core.backend.selection import BACKENDS

MAX_BATCH_SIZE = 8
STEPS = 15


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    backend_name = parser.parse_args().backend
    configure_process(backend_name)
    from unmask.attacks import PGD
    from unmask.attacks.driver import generate_examples
    from unmask.attacks.target_model import TargetModel
    from unmask.core.batching import get_default_batch_size

    run_spec = load_run_spec("defense=madry", f"n={MAX_BATCH_SIZE}", f"backend={backend_name}")
    dataset = run_spec.dataset
    model = TargetModel(
        load_undefended_classifier(run_spec), batch_size=get_default_batch_size(dataset.shape)
    )

    def run_steps(image_count: int) -> None:
        generate_examples(
            model,
            PGD(steps=STEPS).create_step(is_stochastic=False),
            dataset[:image_count].to_float32(),
            dataset.labels[:image_count],
            norm=run_spec.threat.norm,
            epsilon=run_spec.threat.epsilon,
            keys=np.arange(image_count, dtype=np.int32),
        )

    milliseconds = {
        str(size): 1000 * measure_min_seconds(run_steps, size) / STEPS
        for size in range(1, MAX_BATCH_SIZE + 1)
    }
    print_table([{"ms for each step": backend_name, **milliseconds}])


if __name__ == "__main__":
    main()
