"""Running other people's code so that it changes no file that was there before.

The code runs in a `sandbox`, in a `mirror` of its folder. `seccomp` has the kernel hold up each of its writes, or else
`audit` sees those that Python makes, and the `rules` say what becomes of each.
"""
