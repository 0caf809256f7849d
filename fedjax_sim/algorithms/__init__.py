"""Federated algorithms, and the interface for writing one."""

from fedjax_sim.algorithms.adaptive import FedAdagrad, FedAdam, FedYogi
from fedjax_sim.algorithms.apfl import APFL
from fedjax_sim.algorithms.base import (
    Algorithm,
    Client,
    Clients,
    Each,
    Forward,
    Inbox,
    Local,
    Report,
    Server,
    Step,
)
from fedjax_sim.algorithms.baselines import Alone, MinibatchSGD, Pooled
from fedjax_sim.algorithms.ditto import Ditto
from fedjax_sim.algorithms.estimates import EF21, Diana, FedVARP
from fedjax_sim.algorithms.fedavg import FedAvg
from fedjax_sim.algorithms.fedavgm import FedAvgM
from fedjax_sim.algorithms.feddyn import FedDyn
from fedjax_sim.algorithms.fedexp import FedExP
from fedjax_sim.algorithms.fedmd import FedMD
from fedjax_sim.algorithms.fednova import FedNova
from fedjax_sim.algorithms.fedper import FedPer, FedRep
from fedjax_sim.algorithms.fedprox import FedProx
from fedjax_sim.algorithms.fine_tune import FineTune
from fedjax_sim.algorithms.gradient_tracking import GradientTracking
from fedjax_sim.algorithms.ifca import IFCA
from fedjax_sim.algorithms.marina import Marina
from fedjax_sim.algorithms.mime import Mime, MimeLite
from fedjax_sim.algorithms.moon import Moon
from fedjax_sim.algorithms.personal import Personal
from fedjax_sim.algorithms.proxskip import ProxSkip
from fedjax_sim.algorithms.qffl import QFFL
from fedjax_sim.algorithms.scaffold import Scaffold
from fedjax_sim.algorithms.vertical import VerticalSGD
from fedjax_sim.core.trees import Vector

__all__ = [
    "APFL",
    "Algorithm",
    "Alone",
    "Client",
    "Clients",
    "Diana",
    "Ditto",
    "EF21",
    "Each",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedDyn",
    "FedExP",
    "FedMD",
    "FedNova",
    "FedPer",
    "FedProx",
    "FedRep",
    "FedVARP",
    "FedYogi",
    "FineTune",
    "Forward",
    "GradientTracking",
    "IFCA",
    "Inbox",
    "Local",
    "Marina",
    "Mime",
    "MimeLite",
    "MinibatchSGD",
    "Moon",
    "Personal",
    "Pooled",
    "ProxSkip",
    "QFFL",
    "Report",
    "Scaffold",
    "Server",
    "Step",
    "Vector",
    "VerticalSGD",
]
