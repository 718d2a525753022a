"""An approximation as data: its circuit, its file, its export, the shipped ones and the solver."""
