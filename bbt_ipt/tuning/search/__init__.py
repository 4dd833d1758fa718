"""The parts of a search that know no job and no kind of subspace: its budget, its state, the loop and the race."""
