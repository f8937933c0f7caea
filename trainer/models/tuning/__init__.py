"""The ways to tune a model: which parameters each adds, which it trains, and what it releases."""

from trainer.config import TuningConfig
from trainer.models.family import Architecture
from trainer.models.tuning.adapters import AdapterTuning, CompacterTuning
from trainer.models.tuning.head import HeadTuning
from trainer.models.tuning.lora import LoraTuning
from trainer.models.tuning.method import TuningMethod
from trainer.models.tuning.rgp import RgpTuning

_METHODS = {
    "full": TuningMethod,
    "head": HeadTuning,
    "lora": LoraTuning,
    "adapter": AdapterTuning,
    "compacter": CompacterTuning,
    "rgp": RgpTuning,
}


def method_for(architecture: Architecture, tuning: TuningConfig) -> TuningMethod:
    """Returns the tuning method that the config names, not yet attached to a model."""
    return _METHODS[tuning.method](architecture, tuning.in_effect)
