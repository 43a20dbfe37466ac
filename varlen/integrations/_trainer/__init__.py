"""The parts of `RecipeMixin`. These modules import transformers and Accelerate."""
