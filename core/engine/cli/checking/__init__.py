"""`engine check`: whether a model will start on a card that is not there."""
