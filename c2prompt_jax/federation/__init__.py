"""The server's side of a round: who takes part, faults, what a rule adds, and the traffic."""
