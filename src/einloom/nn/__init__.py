"""Neural network modules."""

from einloom.nn import functional as functional
from einloom.nn import init as init
from einloom.nn import utils as utils
from einloom.nn.activation import *
from einloom.nn.attention import *
from einloom.nn.containers import *
from einloom.nn.conv import *
from einloom.nn.dropout import *
from einloom.nn.linear import *
from einloom.nn.loss import *
from einloom.nn.module import Module as Module
from einloom.nn.normalisation import *
from einloom.nn.parameter import Buffer as Buffer
from einloom.nn.parameter import Parameter as Parameter
from einloom.nn.pooling import *
from einloom.nn.recurrent import *
from einloom.nn.reshaping import *
from einloom.nn.transformer import *
