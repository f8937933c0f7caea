"""The ways to tune a model: which parameters each adds, which it trains, and what it releases."""

from trainer.config import TuningConfig
from trainer.models.family import Architecture
from trainer.models.tuning.adapters import Adapters, Compacter
from trainer.models.tuning.lora import LowRank
from trainer.models.tuning.method import Method
from trainer.models.tuning.rgp import Rgp

_METHODS = {"full": Method, "lora": LowRank, "adapter": Adapters, "compacter": Compacter, "rgp": Rgp}


def method_for(architecture: Architecture, tuning: TuningConfig) -> Method:
    return _METHODS[tuning.method](architecture, tuning.in_effect)
