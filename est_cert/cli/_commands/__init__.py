"""One file for each command: ``add_to`` declares its flags, and ``run`` gets those that are given.

A flag that is left out takes the Python function's default. These files import what is heavy only
inside their functions, so that ``est-cert --help`` stays quick.
"""
