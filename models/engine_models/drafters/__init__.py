"""The drafters for speculative decoding that have a checkpoint of their own."""

from engine_models.drafters.dflash import DFlashMethod
from engine_models.drafters.draft_model import DraftModelMethod
from engine_models.drafters.eagle3 import Eagle3Method

DRAFTERS = [DraftModelMethod(), Eagle3Method(), DFlashMethod()]
