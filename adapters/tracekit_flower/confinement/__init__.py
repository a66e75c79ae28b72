"""Running other people's code so that it changes no file that was there before.

The code runs in a child process (`sandbox`), in a temporary copy of its folder (`mirror`). Each write is intercepted by
the kernel (`seccomp`) or, failing that, by Python (`audit`), and the `rules` let it through, redirect it or refuse it.
"""
