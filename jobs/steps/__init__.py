"""The work itself: asking, labelling and training."""
