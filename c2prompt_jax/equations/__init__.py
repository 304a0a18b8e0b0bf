"""The paper's equations, as functions of arrays. Nothing here reads or writes a file."""
