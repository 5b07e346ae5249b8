"""`release`: a folder of calibrated, evaluated files with a model card. See `steps.Release`."""
