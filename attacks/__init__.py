"""The attacks. Pass an instance as `attack=` to `unmask.evaluate`. Importing this package imports Keras."""

# First, because the back end must be selected before Keras is imported.
from ..core.backend import default_selection  # noqa: F401
from .apgd import APGD
from .auto import AdaptiveAttack
from .base import Attack
from .carlini_wagner import CarliniWagnerL2
from .carlini_wagner_lid import CarliniWagnerLid
from .finite_difference import FiniteDifferenceAttack
from .fmn import FMN
from .geoda import GeoDA
from .iterative_fgsm import IterativeFGSM
from .ls_pga import LSPGA
from .noise import RandomNoiseAttack
from .pgd import FGSM, PGD
from .reparameterization import ReparameterizationAttack
from .spsa import SPSA
from .square import SquareAttack

__all__ = [
    "APGD",
    "FGSM",
    "FMN",
    "LSPGA",
    "PGD",
    "SPSA",
    "AdaptiveAttack",
    "Attack",
    "CarliniWagnerL2",
    "CarliniWagnerLid",
    "FiniteDifferenceAttack",
    "GeoDA",
    "IterativeFGSM",
    "RandomNoiseAttack",
    "ReparameterizationAttack",
    "SquareAttack",
]
