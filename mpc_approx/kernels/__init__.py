"""The circuits behind `activations`, `layers` and the compiler, each written once over `fixed_point.Fixed`."""
