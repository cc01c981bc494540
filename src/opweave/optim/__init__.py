"""Optimizers, and schedules for their learning rates."""

from opweave.optim import lr_scheduler, swa_utils
from opweave.optim.adadelta import Adadelta
from opweave.optim.adafactor import Adafactor
from opweave.optim.adagrad import Adagrad
from opweave.optim.adam import Adam
from opweave.optim.adamax import Adamax
from opweave.optim.adamw import AdamW
from opweave.optim.asgd import ASGD
from opweave.optim.lbfgs import LBFGS
from opweave.optim.muon import Muon
from opweave.optim.nadam import NAdam
from opweave.optim.optimizer import Optimizer
from opweave.optim.radam import RAdam
from opweave.optim.rmsprop import RMSprop
from opweave.optim.rprop import Rprop
from opweave.optim.sgd import SGD

__all__ = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "LBFGS",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
    "lr_scheduler",
    "swa_utils",
]
