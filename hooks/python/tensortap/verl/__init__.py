"""The collector for an unedited verl. `VERL_USE_EXTERNAL_MODULES=tensortap.verl` imports this in each process."""

from tensortap._imports import alias_msprobe
from tensortap.verl import attach, engines

alias_msprobe()
attach.install()
engines.install()
