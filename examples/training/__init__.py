"""What the training scripts share: the command line, the run's folder, the loop and the reports."""
