"""The parts of `check_method`: a toy run, and a file for each thing that is checked on it."""
