"""The analyses of the IPT paper (Qin et al., arXiv 2110.07867), with gradient and gradient-free IST side by side."""
