"""Neural network modules."""

from einloom.nn import functional as functional
from einloom.nn import utils as utils
from einloom.nn.layers import *
from einloom.nn.module import Module as Module
from einloom.nn.module import Parameter as Parameter
from einloom.nn.recurrent import *
