"""The kernels in plain torch: what every back end must compute, and a fallback for any device."""
