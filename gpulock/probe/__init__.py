"""This machine, or one reached through a command, as a target.

The modules listed in remote.py are also sent to far machines, so they keep to Python 3.6 and its standard library.
"""
