"""Published encoders by name: what `model.image=NAME` and `model.text=NAME` stand for."""
