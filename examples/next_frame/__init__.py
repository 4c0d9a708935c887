"""The parts of predict_frames.py that are not the model: data, timing and the picture."""
