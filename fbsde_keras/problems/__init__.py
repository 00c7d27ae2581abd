"""Test problems as functions with parameters. Each result has a `reference`."""

from fbsde_keras.problems.article import exponential, exponential_twin
from fbsde_keras.problems.control import (
    consumption,
    controlled_rate,
    dividends,
    lq_dense,
    lq_jumps,
    portfolio,
)
from fbsde_keras.problems.coupled import (
    controlled_brownian,
    coupled_sine,
    coupled_volatility,
    long_horizon,
)
from fbsde_keras.problems.dated import asian_call, autocall, barrier_call, kou_barrier, swap
from fbsde_keras.problems.diffusions import (
    allen_cahn,
    burgers,
    default_risk,
    different_rates,
    hjb,
    quadratic_gradient,
    reaction_diffusion,
)
from fbsde_keras.problems.exercise import (
    american_call,
    american_put,
    bermudan_put,
    heston_american_put,
    max_call,
    reverse_convertible,
    swing,
)
from fbsde_keras.problems.jumps import (
    cgmy_call,
    coupled_merton,
    crash_basket,
    jump_driver,
    kou_call,
    merton_basket,
    merton_call,
    self_exciting,
    variance_gamma_call,
)
from fbsde_keras.problems.square_root import bates_call, cev_call, cir_bond, heston_call, svcj_call
from fbsde_keras.problems.trading import avellaneda_stoikov, execution, market_maker
from fbsde_keras.problems.xva import cva, xva

__all__ = [
    "allen_cahn",
    "american_call",
    "american_put",
    "asian_call",
    "autocall",
    "avellaneda_stoikov",
    "barrier_call",
    "bates_call",
    "bermudan_put",
    "burgers",
    "cev_call",
    "cgmy_call",
    "cir_bond",
    "consumption",
    "controlled_brownian",
    "controlled_rate",
    "coupled_merton",
    "coupled_sine",
    "coupled_volatility",
    "crash_basket",
    "cva",
    "default_risk",
    "different_rates",
    "dividends",
    "execution",
    "exponential",
    "exponential_twin",
    "heston_american_put",
    "heston_call",
    "hjb",
    "jump_driver",
    "kou_barrier",
    "kou_call",
    "long_horizon",
    "lq_dense",
    "lq_jumps",
    "market_maker",
    "max_call",
    "merton_basket",
    "merton_call",
    "portfolio",
    "quadratic_gradient",
    "reaction_diffusion",
    "reverse_convertible",
    "self_exciting",
    "svcj_call",
    "swap",
    "swing",
    "variance_gamma_call",
    "xva",
]
