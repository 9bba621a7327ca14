"""The parts that models are described in. Importing one does not import torch."""
